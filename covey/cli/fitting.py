"""`covey fit`."""

from collections.abc import Sequence

from covey import offline
from covey.cli.flags import flag_of
from covey.cli.training import algorithm_parser, asks_for_help, with_config
from covey.cluster.planning.fitting import RUN_SETTINGS, refusals
from covey.learners.algorithm import fit_settings_of
from covey.learners.registry import find_algorithm


def run_fit(arguments: Sequence[str]) -> int:
    parser = algorithm_parser("fit", "Learn from recorded episodes.", "DATA")
    parser.add_argument(
        "data", nargs="*", metavar="DATA", help="Parquet files, folders of them, or minari:ID"
    )
    parser.add_argument("--env", help="it is only asked for its spaces; default: those in the recording")
    first, elsewhere = with_config(parser.peek(arguments)), {}
    if "algorithm" in first:
        kind = find_algorithm(first["algorithm"])
        parser.add_settings(f"{kind.__name__} settings", kind, {}, skip=fit_settings_of(kind).online_only)
        parser.add_settings("fit settings", fit_settings_of(kind), {})
        elsewhere = {
            flag_of(name): f"{flag_of(name)} {why}. Leave it out." for name, why in refusals(kind).items()
        }
    parser.add_run_settings(RUN_SETTINGS, "run settings")
    given = parser.read(arguments, elsewhere) if "algorithm" in first or asks_for_help(arguments) else {}
    offline.fit(given.pop("algorithm", None), given.pop("data", None) or None, **given)
    return 0
