from tropism.experience.evaluation import Evaluation
from tropism.learners.protocol import Iteration
from tropism.rollout import Episode, Episodes
from tropism.runs.counters import WINDOW, RunCounters


def test_a_flag_once_seen_is_zero_when_no_recent_episode_has_it():
    counters = RunCounters()
    counters.add(Iteration(1, [Episode(1.0, 1, {"solved": 1.0})], {}), 0.0)
    counters = RunCounters.restored(counters.state())
    assert counters.add(Iteration(1, [Episode(0.0, 1, {})] * WINDOW, {}), 0.0)["solved"] == 0
    assert counters.evaluation_metrics(Evaluation([0.0], [1], {}))["eval_solved"] == 0


def test_a_tasks_metric_has_one_name_before_and_after_the_learner_reports_its_own():
    counters, episodes = RunCounters(), [Episode(0.0, 1, {"value": 7.0})]
    assert counters.add(Iteration(1, episodes, {}), 0.0)["task_value"] == 7
    assert counters.add(Iteration(1, episodes, {"value": 1.0}), 0.0).items() >= {"task_value": 7, "value": 1}.items()


def test_an_evaluation_keeps_both_lengths():
    metrics = RunCounters().evaluation_metrics(Evaluation([2.0], [5], {"length": 8.0}))
    assert metrics == {"eval_return": 2, "eval_length": 5, "eval_task_length": 8}


def test_episodes_in_lists_count_as_their_objects_do():
    ours, plain = RunCounters(), RunCounters()
    for count in 3, 0, 2 * WINDOW, 5:
        episodes = Episodes([0.1 * n for n in range(count)], [*range(1, count + 1)])
        metrics = ours.add(Iteration(1, episodes, {}), 0.0)
        assert metrics == plain.add(Iteration(1, [*episodes], {}), 0.0) and ours == plain
        assert count <= WINDOW or metrics["length"] == WINDOW + 0.5
