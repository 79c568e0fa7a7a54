"""PPO: its settings, its learner and its offline fitter. Internal."""

from covey.learners.ppo.settings import PPO

# Policy files can name it as covey.learners.ppo:PPO.
__all__ = ["PPO"]
