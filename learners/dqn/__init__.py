"""DQN: its settings, its learner and its offline fitter. Internal."""

from covey.learners.dqn.settings import DQN

# Policy files can name it as covey.learners.dqn:DQN.
__all__ = ["DQN"]
