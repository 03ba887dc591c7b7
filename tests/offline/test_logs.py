import collections
import csv
import gzip
import io
import itertools

import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.offline.logs import delimited, sources, transition_counts

CLEAN = """state,action,reward,next_state
007,café,1.5,NA
NA,go,-0.25,1.10
007,go,1200.5,7
7,go,0,1.10
007,café,2.5,NA
NA,go,-0.75,007
"""
EXPECTED = {
    ("007", "café", "NA"): (2, 2.0),
    ("007", "go", "7"): (1, 1200.5),
    ("7", "go", "1.10"): (1, 0.0),
    ("NA", "go", "007"): (1, -0.75),
    ("NA", "go", "1.10"): (1, -0.25),
}
ROWS = list(csv.reader(io.StringIO(CLEAN)))
SEMICOLONS = "".join(
    f"{state};{action};{reward.replace('.', ',')};{successor}\n"
    for state, action, reward, successor in ROWS
)


def summarise_transitions(model):
    table = model.table()
    keys = zip(table.state, table.action, table.next_state, strict=True)
    rows = zip(keys, table["count"], table.reward, strict=True)
    return {key: (count, round(reward, 9)) for key, count, reward in rows}


@pytest.fixture
def estimate_csv(tmp_path):
    def write_and_estimate(data, **options):
        (tmp_path / "log.csv").write_bytes(data.encode() if isinstance(data, str) else data)
        return jaxrl.estimate(tmp_path / "log.csv", **options)

    return write_and_estimate


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 256)
    monkeypatch.setattr(sources, "CHUNK_ROWS", 17)
    monkeypatch.setattr(transition_counts, "BATCH_ROWS", 30)


FORMATS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS,
    "grouped digits": SEMICOLONS.replace("1200,5", "1.200,5"),
    "spaced digits": SEMICOLONS.replace("1200,5", "1\xa0200,5").encode("cp1252"),
    "quoted thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "old mac": CLEAN.replace("\n", "\r"),
    "names": CLEAN.replace("state,action,reward,next_state", "S,A,R,Next State"),
    "order": "".join(
        f"{successor},{reward},x,{state},{action}\n" for state, action, reward, successor in ROWS
    ),
    "title": f"Visits, by state\nAs of March,,,\n\n{CLEAN}",
    "empty rows": CLEAN.replace("\n7,", "\n\n,,,\n  \n,\n7,") + ",,,\n",
    "spaces": CLEAN.replace(",", ", "),
    "quoted": "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in ROWS),
    "trailing delimiter": CLEAN.replace("\n", ",\n").replace("next_state,", "next_state"),
    "no final newline": CLEAN.strip(),
}


@pytest.mark.parametrize("format_name", FORMATS)
def test_file_formats_give_the_same_model(estimate_csv, format_name):
    assert summarise_transitions(estimate_csv(FORMATS[format_name])) == EXPECTED


def test_tables_give_the_same_model(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype=str, na_filter=False).astype({"reward": float})
    frame.to_parquet(tmp_path / "log.parquet")
    for log in (
        frame,
        frame.astype({"state": "category", "action": object}),
        tmp_path / "log.parquet",
    ):
        assert summarise_transitions(jaxrl.estimate(log)) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,go,much,b", "the reward is 'much', not a number"),
        ("a,go,nan,b", "the reward is 'nan'"),
        ("a,go,,b", "the reward is missing"),
        (",go,1,b", "the state is missing"),
        ("a,,1,b", "the action is missing"),
        ("a,go,1,", "the next state is missing"),
        ("a,go,1", "the row has 3 cells"),
        ("a,go,1,5,b", "the row has 5 cells"),
        ('a,go,1,"b', "a quotation mark is not closed"),
    ],
)
def test_error_for_an_invalid_row_names_its_line(estimate_csv, small_chunks, row, message):
    prefix = "Title\n\nstate,action,reward,next_state\n" + 'a,"g\no",0.5,b\n\n,,,\n,\n' * 40
    with pytest.raises(ValueError, match=f"log.csv, line 204: {message}"):
        estimate_csv(f"{prefix}{row}\n" + "a,go,1,b\n" * 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("s,a,r,sp\n", "no transitions"),
        ("1,2,3,4\n", "No state column"),
        ("s,treatment,r,sp\n1,2,3,4\n", "No action column"),
        ("s,a,r,destination\n1,2,3,4\n", "No next_state column"),
        ("s,a,sp\n1,2,3\n", "no reward column"),
        ("s,state,a,r,sp\n1,1,2,3,4\n", "Both 'state' and 's'"),
        ("s;a;r;sp\n1;2;1.234;4\n", "line 2: .*thousands or a fraction"),
        ("s;a;r;sp\n" + "1;2;0,5;4\n" * 3000 + "1;2;1.5;4\n", "line 3,002: .*decimal mark is ','"),
        ('s,a,r,sp,note\n1,1,1,1,"\n1,1,1,1,x\n1,1,1,1,"\n', "line 2: a quotation mark"),
        ("id,date,time,s,a,r\n", "Both 'time' and 'date'"),
        ("n,s,a,r,sp\n" + "".join(f"{n},1,1,1,1\n" for n in range(5)), "numbers the rows"),
        ("id,s,a,r\n1,1,1,1\n2,1,,5\n", "line 3: the action is missing"),
        ("s,a,r,sp,count\n1,2,3,4,1.5\n", "line 2: the count is 1.5"),
        ("s,a,r,sp,done\n1,2,3,4,maybe\n", "line 2: done is 'maybe'"),
        ("id,t,s,a,r\n1,0,1,1,1\n1,0,1,1,1\n", "line 3: .*same step"),
        ("id,date,s,a,r\n1,2026-01-01,1,1,1\n1,01/02/2026,1,1,1\n", "line 3: the order is '01/"),
    ],
    ids=lambda text: text[:30],
)
def test_ambiguous_or_invalid_logs_are_rejected(estimate_csv, text, message):
    with pytest.raises(ValueError, match=message):
        estimate_csv(text)


def test_dates_and_costs_of_a_spreadsheet_export_are_parsed(estimate_csv):
    text = "Export; plant\nAsset ID;Insp. Date;State;Action;Cost\n"
    text += "7;1.2.2026;worn;fix;1.200,50 €\n7;13.01.2026;good;wait;0,00 €\n"
    for data in (text, text.encode("cp1252")):
        assert estimate_csv(data, reward="-cost").table().reward.tolist() == [0, -1200.5]
    assert estimate_csv(text, reward="-cost").start.tolist() == [1, 0]
    with pytest.raises(ValueError, match="Write '-cost'"):
        estimate_csv(text, reward="cost")


def test_deduplication_preserves_counts_and_line_numbers(estimate_csv, small_chunks):
    text = "s,a,r,sp\n" + "a,go,1,b\nb,go,2,a\n" * 100 + ",,,\n\n" + "a,go,3,b\n" * 100
    assert summarise_transitions(estimate_csv(text)) == {
        ("a", "go", "b"): (200, 2),
        ("b", "go", "a"): (100, 2),
    }
    with pytest.raises(ValueError, match="line 304: the reward is 'x'"):
        estimate_csv(text + "a,go,x,b\n" + "a,go,3,b\n" * 50)


def test_non_ascii_label_in_a_later_chunk_is_decoded(estimate_csv, small_chunks):
    text = "s,a,r,sp\n" + "a,go,1,b\n" * 200 + "é,go,1,b\n"
    assert list(estimate_csv(text.encode("cp1252")).states) == ["a", "b", "é"]


def test_pandas_missing_values_and_intervals_become_labels(estimate_csv):
    frame = pd.DataFrame({"s": [1, 2], "a": "x", "r": 1, "sp": [2, None], "done": [False, True]})
    assert list(estimate_csv(frame.to_csv()).states) == list(jaxrl.estimate(frame).states) == [1, 2]
    binned = frame.assign(s=pd.cut(frame.s, [0, 1, 2]), sp=pd.cut(frame.sp, [0, 1, 2]))
    assert list(jaxrl.estimate(binned).states) == ["(0, 1]", "(1, 2]"]
    assert jaxrl.estimate(frame.assign(r="1.234"), decimal=",").rewards.max() == 1234


def test_large_sparse_ids_remain_exact_integers(estimate_csv):
    model = estimate_csv(f"s,a,r,sp\n{10**20},5,1,-3\n-3,900,1,{10**20 + 1}\n")
    assert list(model.states) == [-3, 10**20, 10**20 + 1]


def test_state_may_span_several_columns(estimate_csv):
    text = "Stock level,day,action,cost,next stock level,day_next\n3,mon,buy,2,4,tue\n"
    for options in ({}, {"state": ["stock level", "day"]}):
        row = estimate_csv(text, reward="-cost", **options).table().iloc[0].to_dict()
        assert list(row.items())[:2] == [("Stock_level", 3), ("day", "mon")]
        assert (row["next_day"], row["reward"]) == ("tue", -2)


@pytest.mark.parametrize("arrangement", ["grouped", "interleaved", "shuffled"])
@pytest.mark.parametrize("layout", ["transitions", "steps", "final states"])
def test_linked_episodes_match_a_reference_loop(estimate_csv, small_chunks, arrangement, layout):
    generator = np.random.default_rng(len(arrangement + layout))
    rows = []
    rewards = collections.defaultdict(list)
    starts = collections.Counter()
    for episode in range(40):
        path = generator.integers(8, 13, generator.integers(2, 9)).tolist()
        starts[path[0]] += 1
        for step, (state, successor) in enumerate(itertools.pairwise(path)):
            action = generator.choice(["a", "bc"])
            reward = round(generator.normal(), 2)
            rows.append((f"e{episode}", step, state, action, reward, successor))
            lacks_successor = layout == "steps" and step == len(path) - 2
            rewards[state, action, -1 if lacks_successor else successor, lacks_successor].append(
                reward
            )
        if layout == "final states":
            rows.append((f"e{episode}", len(path) - 1, path[-1], None, None, None))
    frame = pd.DataFrame(rows, columns=["episode", "step", "s", "a", "r", "sp"])
    frame = frame if layout == "transitions" else frame.drop(columns="sp")
    frame = frame.sort_values("step", kind="stable") if arrangement == "interleaved" else frame
    frame = frame.sample(frac=1, random_state=0) if arrangement == "shuffled" else frame
    for model in (jaxrl.estimate(frame), estimate_csv(frame.to_csv(index=False))):
        table = (
            model.table()
            .replace({None: -1})
            .set_index(["state", "action", "next_state", "terminated"])
        )
        assert table["count"].to_dict() == {key: len(samples) for key, samples in rewards.items()}
        expected_rewards = {key: np.mean(samples) for key, samples in rewards.items()}
        assert table.reward.to_dict() == pytest.approx(expected_rewards)
        assert model.start * 40 == pytest.approx([starts[state] for state in model.states])


def test_corrupted_files_parse_or_raise_value_error(estimate_csv):
    generator = np.random.default_rng(0)
    outcomes = set()
    for _ in range(150):
        data = bytearray(CLEAN.encode())
        for index in generator.integers(len(data), size=3):
            data[index] = generator.choice(list(b',;"\n\r\t .-e\0\xff\x81'))
        try:
            outcomes.add(estimate_csv(bytes(data)).counts.sum() > 0)
        except ValueError as error:
            outcomes.add("log.csv" in str(error) and "rejected")
    assert outcomes == {True, "rejected"}


def test_accounting_format_and_german_cost_column_are_parsed(tmp_path):
    rows = ["state;action;Kosten;next", "a;x; -   € ;a", "a;y;1.200,50 €;a", "a;z;(2,5);a"]
    (path := tmp_path / "log.csv").write_text("\n".join(rows), "cp1252")
    assert jaxrl.estimate(path, reward="-Kosten").rewards.tolist() == [[0, -1200.5, 2.5]]
    with pytest.raises(ValueError, match="maximised"):
        jaxrl.estimate(path, reward="Kosten")


def test_dates_with_month_names_are_sorted():
    dates = ["2 Feb 2026", "28 January 2026", "10-Nov-2025"]
    log = {"episode": 1, "date": dates, "state": list("cba"), "action": "go", "reward": 0}
    table = jaxrl.estimate(log, breaks="cut").table()
    assert list(zip(table.state, table.next_state, strict=True)) == [("a", "b"), ("b", "c")]
