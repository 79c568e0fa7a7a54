"""The state of learners in checkpoints of earlier formats."""

import re

from covey.common.state import State


def learner_from_2(state: State) -> State:
    optimizer = dict(state["optimizer"])
    if central := optimizer.get("optimizers", {}).get("central_value"):
        # The critic held the normalizer of the env's state, which is now in an encoder beside it.
        weights = {
            name.replace("0.", "1.0.", 1) if name.startswith("0.normalizer.") else name: tensor
            for name, tensor in central["weights"].items()
        }
        optimizer["optimizers"] = {
            **optimizer["optimizers"],
            "central_value": {**central, "weights": weights},
        }
    if compiled := optimizer.get("compiled"):
        # A graph's kind was "optimizer: Qualified.name[shapes]", and had no optimizer for the policy's.
        kinds = [
            re.sub(r"^(\w+: )?[^\[]*", lambda match: match[1] or "policy: ", one) for one in compiled["kinds"]
        ]
        optimizer["compiled"] = {"changes": 0, **compiled, "kinds": kinds}
    return {**state, "optimizer": optimizer}
