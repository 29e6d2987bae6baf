"""Which tests wait for the second stage, `pytest -m extended`. The first has five minutes on 2 cores.

A test waits if it carries that marker, or uses the shared Ray. The manual's page on clusters is the first stage's test
of Ray. Of the tests in the table, only the rows with the given ids are in the first stage.
"""

FIRST_STAGE_ROWS = {
    "test_the_export_acts_as_the_policy": ["PPO-normalize, stride-vector-settings0"],
    "test_an_example_runs": ["quickstart"],
    "test_a_project_that_is_killed_three_times": ["self-play-SubprocVecEnv-False"],
    "test_the_weights_equal_those_of_plain_learn": ["DQN LunarLander-v3"],
    "test_every_kind_that_can_be_saved_is_exact": ["dummy"],
    "test_a_longer_run_equals_one_of_that_length": ["make0"],
    "test_names_managers_locks_threads_and_finalizers": ["fork-vecenv"],
    "test_a_crashed_workers_simulator_is_ended_and_the_others_are_not": ["fork"],
    "test_nothing_is_left": ["close-forkserver"],
    "test_ctrl_c_or_the_callers_death_leaves_nothing": ["fork-kill"],
    "test_steps_take_the_mailbox_or_the_socket_as_the_other_side_spins_or_sleeps": ["caller"],
    "test_tune_prints_code_that_runs": ["CartPole-v1"],
    "test_drawn_spaces_train_and_play": ["dummy"],
    "test_episodes_equal_ales_own": ["SameStep"],
    "test_images": ["space0-PPO", "space1-DQN"],
    "test_resuming_changes_no_bit": ["PPO-env_fn0"],
    "test_another_task_is_refused_for_a_finished_run_too": ["DummyVecEnv"],
    "test_every_place_that_holds_plain_data_is_exact": ["DummyVecEnv-kept"],
    "test_any_spaces_architecture_and_settings_train_as_in_sb3": ["PPO", "DQN", "SAC"],
    "test_gradients_weights_optimizers_and_logs_are_sb3s": ["PPO", "DQN", "TD3", "MaskablePPO", "RecurrentPPO", "TQC"],
    "test_a_game_agrees_with_sb3s_wrappers": ["True-ale"],
    "test_training_goes_on_after_an_interrupt": ["vecenv-step-dummy", "stable_baselines3-step-dummy"],
    "test_what_a_callback_shares_with_the_environments": ["DummyVecEnv"],
    "test_values_whose_manager_has_ended_are_not_taken_for_saved": ["False"],
    "test_the_checkpoint_rebuilds_an_evaluation_environment": ["make0", "make1"],
    "test_a_missing_key_is_named": ["dummy"],
    "test_it_runs_as_under_python": ["program0"],
}
#: Further cases of features that other tests of the first stage cover.
SECOND_STAGE = {
    "test_a_class_of_the_script_is_taken_from_the_running_program",
    "test_a_crashed_workers_child_is_ended",
    "test_a_curriculum_around_mujoco_and_box2d",
    "test_a_known_environment_goes_on_on_another_backend_and_the_users_own_is_refused",
    "test_a_last_save_that_was_cut_off_is_finished",
    "test_a_loaded_model_keeps_its_count",
    "test_a_queue_that_the_caller_has_used_and_a_shared_value",
    "test_a_reader_during_saves_gets_one_or_the_other",
    "test_a_save_writes_only_what_is_new_and_sees_edits",
    "test_a_value_that_is_made_when_training_starts",
    "test_an_atari_agent_scores_whole_games",
    "test_atari_under_gymnasiums_frame_stack",
    "test_each_run_is_exact_or_refused",
    "test_episodes_equal_envpools_own",
    "test_evaluation_and_native_environments_keep_their_rows",
    "test_global_generators_of_each_process",
    "test_gymnasiums_own_vector_of_environments",
    "test_hidden_state_is_noticed_or_asked_for",
    "test_it_saves_loads_and_resumes",
    "test_logs_survive_a_refusal_a_move_and_a_deletion",
    "test_other_source_another_processor_and_damage_each_cost_one_compilation",
    "test_statistics_with_large_last_observations_load_and_small_files_take_little_memory",
    "test_tensorboard_goes_on_in_its_own_folder_with_each_step_once",
    "test_the_books_of_restarts_are_resumed_too",
    "test_the_same_model_goes_on_after_an_interrupt_or_is_refused",
    "test_what_cannot_be_brought_back_gets_new_episodes",
    "test_workers_start_inside_a_daemon_process",
}


def is_extended(item):
    row = item.callspec.id if hasattr(item, "callspec") else None
    on_ray = "local_ray" in item.fixturenames or (row and item.callspec.params.get("backend") == "ray")
    waits = item.originalname in SECOND_STAGE or row not in FIRST_STAGE_ROWS.get(item.originalname, [row])
    return bool(on_ray) or waits
