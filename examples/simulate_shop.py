"""Writes visits.csv, the log of an imaginary shop. No real customer is in it."""

import csv
from pathlib import Path

import numpy as np

STAGES = ("new", "browsing", "regular", "loyal")
# For each offer: its cost, and at each stage the chances of buying, of moving up and of leaving.
OFFERS = {
    "nothing": (0.0, (0.10, 0.20, 0.50, 0.80), (0.25, 0.15, 0.15, 0), (0.40, 0.25, 0.10, 0.06)),
    "newsletter": (0.2, (0.10, 0.30, 0.55, 0.80), (0.25, 0.40, 0.15, 0), (0.45, 0.20, 0.12, 0.14)),
    "coupon": (5.0, (0.45, 0.35, 0.60, 0.80), (0.65, 0.30, 0.40, 0), (0.15, 0.20, 0.08, 0.06)),
}
HABIT = (0.6, 0.25, 0.15)


def visits(customers=800):
    random = np.random.default_rng(0)
    for customer in range(1, customers + 1):
        stage = 0
        step = 1
        while stage is not None:
            offer = random.choice(list(OFFERS), p=HABIT)
            cost, buys, rises, leaves = OFFERS[offer]
            margin = random.gamma(4, 3) * (random.random() < buys[stage])
            yield f"{customer:04}", step, STAGES[stage], offer, f"{margin - cost:.2f}"
            chance = random.random()
            step = step + 1
            stage = None if chance < leaves[stage] else stage + (chance > 1 - rises[stage])


if __name__ == "__main__":
    with open(Path(__file__).with_name("visits.csv"), "w", newline="") as file:
        file.write("Simulated visits to an imaginary shop\n")
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("customer_id", "step", "state", "action", "reward"))
        writer.writerows(visits())
