"""Which tests wait for the second stage, `pytest -m extended`. The first has five minutes on 2 cores.

A test waits if it carries that marker, or uses the shared Ray. The manual's page on clusters is the first stage's test
of Ray. Of the tests below, only the rows with the given ids are in the first stage.
"""

FIRST_STAGE_ROWS = {
    "test_the_export_acts_as_the_policy": ["PPO-normalize, stride-vector-settings0"],
    "test_an_example_runs": ["quickstart"],
    "test_a_project_that_is_killed_three_times": ["self-play-SubprocVecEnv-False", "curriculum-DummyVecEnv-True"],
    "test_the_weights_equal_those_of_plain_learn": ["on workers", "DQN LunarLander-v3", "stock SB3", "HER"],
    "test_a_curriculum_around_mujoco_and_box2d": ["Harder-Hopper-v5-dummy", "HarderByTally-LunarLander-v3-fork"],
    "test_every_kind_that_can_be_saved_is_exact": ["dummy"],
    "test_global_generators_of_each_process": ["caller"],
    "test_a_longer_run_equals_one_of_that_length": ["make0"],
    "test_names_managers_locks_threads_and_finalizers": ["fork-vecenv"],
    "test_a_queue_that_the_caller_has_used_and_a_shared_value": ["SubprocVecEnv-forkserver"],
    "test_a_crashed_workers_simulator_is_ended_and_the_others_are_not": ["fork"],
    "test_nothing_is_left": ["close-forkserver"],
    "test_ctrl_c_or_the_callers_death_leaves_nothing": ["fork-kill"],
    "test_steps_take_the_mailbox_or_the_socket_as_the_other_side_spins_or_sleeps": ["caller"],
    "test_tune_prints_code_that_runs": ["CartPole-v1"],
    "test_drawn_spaces_train_and_play": ["dummy"],
    "test_episodes_equal_ales_own": ["SameStep"],
}


def is_extended(item):
    row = item.callspec.id if hasattr(item, "callspec") else None
    on_ray = "local_ray" in item.fixturenames or (row and item.callspec.params.get("backend") == "ray")
    return bool(on_ray) or row not in FIRST_STAGE_ROWS.get(item.originalname, [row])
