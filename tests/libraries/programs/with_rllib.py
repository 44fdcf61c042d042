from common import NODES, here, story, tell_stories
from ray import tune  # Above RLlib, as programs write it. It must still be Ray's.
from ray.rllib.algorithms.ppo import PPOConfig

assert tune.__name__ == "ray.tune"


@story
def ppo_learns_to_balance_with_remote_runners():
    config = PPOConfig().environment("CartPole-v1").debugging(seed=0)
    config.env_runners(num_env_runners=2, num_envs_per_env_runner=4)
    config.training(train_batch_size_per_learner=1200, num_epochs=5, minibatch_size=200, lr=2e-3)
    config.rl_module(model_config={"fcnet_hiddens": [32]})
    algorithm = config.build_algo()
    nodes = algorithm.env_runner_group.foreach_env_runner(lambda _: here(), local_env_runner=False)
    assert (len(nodes), len(set(nodes))) == (2, NODES)
    # A pole that is pushed at random stays up for about 20 steps.
    assert any(algorithm.train()["env_runners"]["episode_return_mean"] > 45 for _ in range(25))
    algorithm.stop()


tell_stories(cpus=2)
