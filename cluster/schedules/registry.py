"""The schedules by the name of the `schedule` setting. Their settings' rules are in `planning`."""

from covey.cluster.schedules.asynchronous import Asynchronous
from covey.cluster.schedules.lockstep import Lockstep
from covey.cluster.schedules.schedule import Schedule

SCHEDULES: dict[str, type[Schedule]] = {"lockstep": Lockstep, "async": Asynchronous}
