"""`covey fit`."""

from collections.abc import Sequence

from covey import offline
from covey.cli.flags import Parser, flag_of
from covey.cli.training import asks_for_help, peek, with_config
from covey.cluster.planning.fitting import RUN_SETTINGS, refusals
from covey.cluster.planning.run_config import RunConfig
from covey.learners.algorithm import fit_settings_of
from covey.learners.registry import BUILT_IN, find_algorithm


def _fit_parser() -> Parser:
    parser = Parser(
        "fit",
        "Learn from recorded episodes. `covey fit ALGORITHM --help` adds that algorithm's flags.",
        usage="covey fit ALGORITHM DATA [flags]\n       covey fit --config FILE [flags]",
        conflict_handler="resolve",
    )
    parser.add_argument("algorithm", nargs="?", metavar="ALGORITHM", help=" or ".join(BUILT_IN))
    parser.add_argument(
        "data", nargs="*", metavar="DATA", help="Parquet files, folders of them, or minari:ID"
    )
    parser.add_argument("--env", help="it is only asked for its spaces; default: those in the recording")
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags win over it")
    return parser


def run_fit(arguments: Sequence[str]) -> int:
    first, parser, elsewhere = with_config(peek(_fit_parser(), arguments)), _fit_parser(), {}
    if "algorithm" in first:
        kind = find_algorithm(first["algorithm"])
        parser.add_settings(f"{kind.__name__} settings", kind, {}, skip=fit_settings_of(kind).online_only)
        parser.add_settings("fit settings", fit_settings_of(kind), {})
        elsewhere = {
            flag_of(name): f"{flag_of(name)} {why}. Leave it out." for name, why in refusals(kind).items()
        }
    parser.add_settings(
        "run settings", RunConfig, None, skip=RunConfig.model_fields.keys() - set(RUN_SETTINGS)
    )
    given = parser.read(arguments, elsewhere) if "algorithm" in first or asks_for_help(arguments) else {}
    offline.fit(given.pop("algorithm", None), given.pop("data", None) or None, **given)
    return 0
