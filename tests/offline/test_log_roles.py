"""Roles that are matched by name are checked against the data, as are the unused columns."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.cli.estimate import run_command as run_estimate
from jaxrl.offline.logs import delimited, sample, sources

STAGES = np.array(["lead", "trial", "paid", "loyal", "lapsed"])


def simulate_transitions():
    """60 episodes of 2 to 8 steps. All start in "lead"; those of 8 steps hit the time limit."""
    generator = np.random.default_rng(0)
    rows = []
    for user in range(60):
        stage = 0
        step_count = min(generator.integers(2, 11), 8)
        for step in range(step_count):
            action = generator.integers(2)
            next_stage = 1 + (stage + action * (generator.random() < 0.8)) % 4
            is_last = step == step_count - 1
            rows.append((user, step, STAGES[stage], action, stage, STAGES[next_stage], is_last))
            stage = next_stage
    columns = ["user_id", "step", "state", "action", "reward", "next_state", "is_last"]
    return pd.DataFrame(rows, columns=columns)


FULL = simulate_transitions()
USER = FULL.user_id
STEP = FULL.step
IS_LAST = FULL.is_last
IS_TIMEOUT = STEP == 7
DATES = pd.Timestamp("2026-01-05") + pd.to_timedelta(STEP * 5 * 86400 + USER, "s")
NOISE = pd.Series(np.random.default_rng(1).random(len(FULL)))
STEPS = FULL[["user_id", "state", "action", "reward"]]
TRANSITIONS = FULL[["state", "action", "reward", "next_state"]]
ANONYMOUS = STEPS.drop(columns="user_id")
COUNTS = TRANSITIONS.value_counts().rename("size").reset_index().sort_values(["state", "action"])
PROBABILITIES = COUNTS["size"] / COUNTS.groupby(["state", "action"])["size"].transform("sum")
TABLE = COUNTS.drop(columns="size")


def summarise_model(log, **options):
    model = jaxrl.estimate(log, **options)
    return model.table().round(9).to_csv(), model.start.round(9).tolist()


def reverse_rows(log):
    return log.iloc[::-1]


def shuffle_rows(log):
    return log.sample(frac=1, random_state=0)


def interleave_rows(log):
    return log.loc[DATES.sort_values().index]


# The log, the column that the error names, the arguments that resolve it, and an equivalent log.
REJECTED = {
    "newest first": (reverse_rows(STEPS.assign(x=DATES)), "x", {"order": "x"}, STEPS),
    "shuffled dates": (shuffle_rows(STEPS.assign(x=DATES)), "x", {"order": "x"}, STEPS),
    "descending counter": (reverse_rows(STEPS.assign(x=STEP)), "x", {"order": "x"}, STEPS),
    "shuffled counter": (shuffle_rows(STEPS.assign(x=STEP)), "x", {"order": "x"}, STEPS),
    "unix times": (reverse_rows(STEPS.assign(x=1.7e9 + STEP**2)), "x", {"order": "x"}, STEPS),
    "weeks": (reverse_rows(STEPS.assign(week=STEP**2)), "week", {"order": "week"}, STEPS),
    "export time": (
        reverse_rows(STEPS.assign(x=DATES)).assign(exported_at=1.8e9 + np.arange(len(STEPS))),
        "x",
        {"order": "x"},
        STEPS,
    ),
    "basic iso times": (
        reverse_rows(STEPS.assign(x=DATES.dt.strftime("%Y%m%dT%H%M%S"))),
        "x",
        {"order": "x"},
        STEPS,
    ),
    "integer times": (
        reverse_rows(STEPS.assign(x=DATES.dt.strftime("%Y%m%d%H%M%S").astype(int))),
        "x",
        {"order": "x"},
        STEPS,
    ),
    "serial dates": (
        reverse_rows(STEPS.assign(x=46000 + FULL.index / 24)),
        "x",
        {"order": "x"},
        STEPS,
    ),
    "countdown": (STEPS.assign(time=100 - STEP), "time", {"order": False}, STEPS),
    "sessions of several days": (
        ANONYMOUS.assign(session=USER % 5, day=USER // 5),
        "day",
        {"episode": ["day", "session"]},
        STEPS,
    ),
    "duration": (STEPS.assign(time=NOISE), "time", {"order": False}, STEPS),
    "reversed transitions": (
        reverse_rows(TRANSITIONS.assign(x=USER * 86400 + STEP + 1.7e9)),
        "x",
        {"order": "x"},
        TRANSITIONS,
    ),
    "repeated session": (
        ANONYMOUS.assign(who=USER, session=1 + USER % 3),
        "session",
        {"episode": ["who", "session"]},
        STEPS,
    ),
    "constant session": (
        ANONYMOUS.assign(who=USER, session=1),
        "who",
        {"episode": ["who", "session"]},
        STEPS,
    ),
    "interleaved sessions": (
        interleave_rows(ANONYMOUS.assign(who=USER, session=USER % 2, timestamp=DATES)),
        "who",
        {"episode": ["who", "session"]},
        STEPS,
    ),
    "episodes of several seeds": (
        ANONYMOUS.assign(episode=USER % 20, replicate=USER // 20),
        "replicate",
        {"episode": ["replicate", "episode"]},
        STEPS,
    ),
    "trial number": (ANONYMOUS.assign(who=USER, trial=STEP), "who", {"episode": "who"}, STEPS),
    "row id": (ANONYMOUS.assign(who=USER, id=FULL.index), "who", {"episode": "who"}, STEPS),
    "session within episode": (
        STEPS.assign(step=STEP, session=USER * 10 + STEP // 3),
        "session",
        {"episode": "user_id"},
        STEPS,
    ),
    "transitions in a session": (
        TRANSITIONS.assign(who=USER, session=USER % 3),
        "session",
        {"episode": ["who", "session"]},
        TRANSITIONS,
    ),
    "interleaved transitions": (
        interleave_rows(TRANSITIONS.assign(who=USER)),
        "who",
        {"episode": "who"},
        TRANSITIONS,
    ),
    "terminal by user": (STEPS.assign(terminal=USER % 2), "terminal", {"done": False}, STEPS),
    "random done": (STEPS.assign(done=NOISE < 0.2), "done", {"done": False}, STEPS),
    "terminal in transitions": (
        TRANSITIONS.assign(terminal=USER % 2),
        "terminal",
        {"done": False},
        TRANSITIONS,
    ),
    "request timeout": (STEPS.assign(timeout=NOISE < 0.1), "timeout", {"truncated": False}, STEPS),
    "terminal name": (STEPS.assign(terminal="T2"), "terminal", {"ignore": ["terminal"]}, STEPS),
    "last row flag": (
        TRANSITIONS.assign(x=IS_LAST & ~IS_TIMEOUT),
        "x",
        {"done": "x"},
        TRANSITIONS.assign(done=IS_LAST & ~IS_TIMEOUT),
    ),
    "named flag in shuffled rows": (
        shuffle_rows(TRANSITIONS.assign(gameOver=IS_LAST)),
        "gameOver",
        {"done": "gameOver"},
        shuffle_rows(TRANSITIONS.assign(done=IS_LAST)),
    ),
    "time limit flag": (
        TRANSITIONS.assign(done=IS_LAST, x=IS_TIMEOUT),
        "x",
        {"truncated": "x"},
        TRANSITIONS.assign(done=IS_LAST & ~IS_TIMEOUT),
    ),
    "terminations among endings": (
        TRANSITIONS.assign(done=IS_LAST, env_terminated=IS_LAST & ~IS_TIMEOUT),
        "env_terminated",
        {"done": "env_terminated", "truncated": "done"},
        TRANSITIONS.assign(done=IS_LAST & ~IS_TIMEOUT),
    ),
    "item id": (
        ANONYMOUS.assign(item_id=(NOISE * 8).astype(int)),
        "item_id",
        {"episode": False},
        ANONYMOUS.assign(episode=0),
    ),
    "counts": (
        TABLE.assign(num_events=COUNTS["size"]),
        "num_events",
        {"count": "num_events"},
        TABLE.assign(count=COUNTS["size"]),
    ),
    "purchase frequency": (
        TRANSITIONS.assign(frequency=1 + USER % 5),
        "frequency",
        {"count": False},
        TRANSITIONS,
    ),
    "next state": (
        STEPS.assign(x=FULL.next_state),
        "x",
        {"next_state": "x"},
        TRANSITIONS.assign(episode=USER),
    ),
}


@pytest.mark.parametrize("case", REJECTED)
def test_error_names_the_column_and_the_argument_that_resolves_it(case):
    log, column, options, equivalent_log = REJECTED[case]
    with pytest.raises(ValueError, match=f"'{column}'") as error_info:
        jaxrl.estimate(log)
    assert all(f"{name}={value!r}" in str(error_info.value) for name, value in options.items())
    assert summarise_model(log, **options) == summarise_model(equivalent_log)


@pytest.mark.parametrize(
    "log",
    [
        TABLE.assign(x=PROBABILITIES),
        TABLE.assign(x=PROBABILITIES.round(2)),
        TABLE.assign(x=PROBABILITIES.map("{:.0%}".format)),
        TABLE.assign(probability=PROBABILITIES * 0.9),
        TABLE.drop_duplicates(["state", "action"]).assign(p=1),
        TRANSITIONS.assign(x=~IS_LAST),
        TRANSITIONS.assign(done=IS_LAST, x=np.where(IS_TIMEOUT, "timeout", "ok")),
        reverse_rows(STEPS.assign(x=DATES.dt.strftime("%d/%m/%Y"))),
        reverse_rows(STEPS.assign(x=DATES.astype(str).where(FULL.index != 5, "NULL"))),
        reverse_rows(STEPS.assign(x=DATES.dt.strftime("%b %d, %Y"))),
    ],
)
def test_ignore_resolves_a_column_that_cannot_fill_a_role(log):
    column = log.columns[-1]
    with pytest.raises(ValueError, match=f"column '{column}'"):
        jaxrl.estimate(log)
    assert summarise_model(log, ignore=column) == summarise_model(log.drop(columns=column))


IRRELEVANT_COLUMNS = {
    "created_at": DATES,
    "logged": DATES.dt.strftime("%m/%d/%Y"),
    "signup_date": pd.Timestamp("2020-01-01") + pd.to_timedelta(USER, "D"),
    "row": FULL.index,
    "country": np.array(["fr", "de", "España"])[USER % 3],
    "store_id": USER % 4,
    "channel": np.where(NOISE < 0.5, "web", "app"),
    "is_weekend": DATES.dt.day_of_week > 4,
    "day_of_week": DATES.dt.day_of_week,
    "payment_done": NOISE < 0.3,
    "is_paid": FULL.state == "paid",
    "phase": np.where(STEP < 3, "early", "late"),
    "response_time": NOISE * 100,
    "steps_remaining": 8 - STEP,
    "budget": 100 - STEP,
    "epsilon": 0.99**FULL.index,
    "price": FULL.reward * 10 + (NOISE * 3).astype(int),
    "action_prob": 0.5,
    "prob": NOISE,
    "weight": 60 + USER % 30,
    "previous_action": FULL.action.shift(),
    "error": False,
    "note": None,
    "mixed": pd.Categorical(np.array([1, "1"], object)[USER % 2]),
    "tags": [["a", {"b": 1}]] * len(FULL),
}


@pytest.mark.parametrize(
    "log",
    [
        STEPS,
        STEPS.assign(done=IS_LAST, success=IS_LAST & (NOISE < 0.5)),
        TRANSITIONS,
        TRANSITIONS.assign(episode=USER, terminated=IS_LAST & ~IS_TIMEOUT, done=IS_LAST),
        interleave_rows(STEPS),
    ],
)
def test_irrelevant_columns_do_not_change_the_model(log, tmp_path):
    extended = log.join(pd.DataFrame(IRRELEVANT_COLUMNS, index=FULL.index))
    extended.to_csv(tmp_path / "log.csv", index=False)
    expected = summarise_model(log)
    assert summarise_model(extended) == summarise_model(tmp_path / "log.csv") == expected
    for name in ("steps_remaining", "budget", "response_time", "day_of_week", "epsilon"):
        assert summarise_model(extended[[*log.columns, name]]) == expected


@pytest.mark.parametrize("flag", ["done", "terminal"])
@pytest.mark.parametrize("log", [ANONYMOUS, TRANSITIONS])
def test_an_id_may_contain_several_flagged_episodes(log, flag):
    expected = summarise_model(log.assign(episode=USER, done=IS_LAST))
    assert summarise_model(log.assign(run=USER // 20, **{flag: IS_LAST})) == expected
    assert summarise_model(log.assign(episode=USER % 20, **{flag: IS_LAST})) == expected


def test_episode_ids_reused_by_concatenated_logs_are_rejected():
    log = ANONYMOUS.assign(episode=USER % 20)
    with pytest.raises(ValueError, match=r"share an id.* episode='episode'"):
        jaxrl.estimate(log)
    assert jaxrl.estimate(log, episode="episode").counts.any()


def test_error_for_a_status_column_asks_for_a_boolean_column():
    with pytest.raises(ValueError, match=r"'status' .* boolean column named 'done' .* truncated"):
        jaxrl.estimate(STEPS.assign(status=np.where(IS_LAST, "finished", "running")))


def test_flags_of_other_libraries_are_read():
    expected = summarise_model(TRANSITIONS.assign(done=IS_LAST & ~IS_TIMEOUT))
    for flags in (
        {"terminations": IS_LAST & ~IS_TIMEOUT, "truncations": IS_TIMEOUT},
        {"done": IS_LAST, "TimeLimit.truncated": IS_TIMEOUT},
    ):
        assert summarise_model(TRANSITIONS.assign(**flags)) == expected


def test_lagged_action_is_rejected_unless_the_state_is_lagged_too():
    for name, options in (("previous_action", {"action": "previous_action"}), ("action_prev", {})):
        with pytest.raises(ValueError, match=f"action column '{name}'"):
            jaxrl.estimate(STEPS.rename(columns={"action": name}), **options)
    log = TRANSITIONS.set_axis(["prev_state", "prev_action", "reward", "state"], axis=1)
    assert summarise_model(log, action="prev_action") == summarise_model(TRANSITIONS)


def test_logs_longer_than_the_sample_are_checked(monkeypatch, tmp_path):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 50)
    monkeypatch.setattr(sample, "_MIN_EPISODES", 2)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 512)
    monkeypatch.setattr(sources, "CHUNK_ROWS", 17)
    newest_first = reverse_rows(interleave_rows(STEPS.assign(x=DATES)))
    late_flag = TRANSITIONS.assign(episode_end=FULL.index == FULL.index[-1])
    for log in (newest_first, late_flag):
        log.to_csv(tmp_path / "log.csv", index=False)
        log.to_parquet(tmp_path / "log.parquet", index=False)
        for source in (log, tmp_path / "log.csv", tmp_path / "log.parquet"):
            with pytest.raises(ValueError, match=f"column '{log.columns[-1]}'"):
                jaxrl.estimate(source)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_labels_are_normalised_and_trimmed(tmp_path, encoding):
    spellings = ["café au lait", "café au lait\xa0", "\xa0café\xa0au lait "]
    if encoding == "utf-8":
        spellings += [unicodedata.normalize("NFD", spellings[0]), "\u3000café au lait\u200b"]
        spellings += ["\uff43afé au lait"]
    rows = [f"{label},go,1,{end}" for label in spellings for end in ("x²", "x2")]
    (tmp_path / "log.csv").write_text("\n".join(["s,a,r,sp", *rows]), encoding)
    assert list(jaxrl.estimate(tmp_path / "log.csv").states) == ["café au lait", "x2", "x²"]


def test_command_line_errors_name_flags(tmp_path, capsys):
    path = str(tmp_path / "log.csv")
    REJECTED["repeated session"][0].to_csv(path, index=False)
    with pytest.raises(ValueError, match=r"with --episode 'who' 'session', .* --episode 'session'"):
        run_estimate([path])
    STEPS.assign(x=IS_LAST).to_csv(path, index=False)
    with pytest.raises(ValueError, match=r"with --done 'x' .* give --ignore 'x'\."):
        run_estimate([path])
    assert run_estimate([path, "--ignore", "x"]) == 0
    assert "not used: x" in capsys.readouterr().out
