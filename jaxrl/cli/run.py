"""`jaxrl run`."""

import jaxrl
from jaxrl.cli.parser import (
    Parser,
    add_checkpoint_flag,
    add_device_flag,
    get_given_options,
    print_json,
)
from jaxrl.formats.tables import escape_control_characters

SUMMARY = "run an experiment file: environments x agents x settings x seeds"


def run_command(arguments: list[str]) -> int:
    """Run or resume an experiment. Return 1 if a seed diverged or missed its target."""
    parser = Parser(prog="jaxrl run", description=f"{SUMMARY.capitalize()}.")
    add = parser.add_argument
    add("experiment", help="a TOML file")
    add(
        "--out",
        metavar="DIRECTORY",
        help="default: the file's `out`, or else its name without .toml",
    )
    add_checkpoint_flag(parser, "STEPS")
    add_device_flag(parser)
    add("--check", action="store_true", help="check the file and list its runs, but train nothing")
    add("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)
    if options.check:
        from jaxrl.experiments.config import read_experiment

        for cell in read_experiment(options.experiment).cells:
            trial_count = len(cell.request.plan.list_trials())
            print(escape_control_characters(f"{cell}: {trial_count:,} seeds and settings"))
        return 0
    from jaxrl.checkpoints.store import SETTINGS_FILE, read_json

    experiment = jaxrl.run(
        options.experiment, **get_given_options(options, ("out", "checkpoint_every", "device"))
    )
    if options.json:
        print_json({"out": str(experiment.folder), "table": experiment.table().to_dict("records")})
    else:
        print(experiment)
    settings = read_json(experiment.folder / SETTINGS_FILE)["runs"].values()
    for run, run_settings in zip(experiment.runs.values(), settings, strict=True):
        expected_status = "finished" if run_settings["target"] is None else "target"
        if (run.status != expected_status).any():
            return 1
    return 0
