"""The base class of the policies that ``ioi evaluate-policy`` runs."""

from numpy.typing import ArrayLike

from ioi_lightning.env.gym import BatchedEnv, Observation


class Policy:
    """A closed-loop policy. Implement ``act``, or override ``drive`` to step the environment directly."""

    batched = True
    """False for a policy that can run only one episode at a time."""
    needs_fixed_camera = False
    """If True, ``ioi evaluate-policy`` rejects a model whose camera pose varies between episodes."""

    def reset(self, env: BatchedEnv) -> None:
        """Prepare for new episodes. ``env.tasks`` and ``env.instructions`` have one entry for each."""

    def act(self, observation: Observation) -> ArrayLike:
        """Return absolute joint targets (B, J), or chunks of them (B, n, J).

        Args:
            observation: ``pixels`` (B, H, W, 3) uint8, and ``agent_pos`` (B, J) in radians and metres.
        """
        raise NotImplementedError

    def drive(self, env: BatchedEnv) -> None:
        """Run the episodes of ``env``, which has just been reset, until they end."""
        self.reset(env)
        while env.elapsed_steps < env.episode_length:
            env.step(self.act(env.observation))
