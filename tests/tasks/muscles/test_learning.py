import pytest

import tropism as tp

pytest.importorskip("mujoco")


def test_recurrent_sac_learns_to_reach_on_its_preset():
    run = tp.train("sac", "tropism/Reach-v0", core="rnn", steps=12_000, eval_every=0)
    assert tp.evaluate(run.policy, "tropism/Reach-v0", episodes=24).metrics["final_error"] < 0.02  # from 0.12 m
