import numpy as np
import pytest
import torch

import tropism as tp

pytest.importorskip("mujoco")

RAMP = np.linspace(5, 40, 15)[:, None]
SMALL = {"core": "rnn", "core_size": 8, "hidden": 8, "critic_hidden": 8, "minibatch_size": 48, "warmup_steps": 100}


def fitted(path, rates, **given):
    np.savez(path, **rates)
    settings = {"steps": 130, "eval_every": 0, "env_args": {"targets": 2, "duration": 0.3}, "fit_penalty": 10}
    return (
        tp.Run("sac", "tropism/Reach-v0", fit_rates=str(path), **SMALL | settings | given).finish().policy.state_dict()
    )


def test_a_fit_depends_on_neither_the_order_nor_the_spelling_of_conditions(tmp_path):
    plain = fitted(tmp_path / "plain.npz", {"0": RAMP, "180": RAMP[::-1]})
    respelt = fitted(tmp_path / "respelt.npz", {"180.0": RAMP[::-1], "0.0": RAMP})
    torch.testing.assert_close(respelt, plain, atol=0, rtol=0)


def test_a_fit_reads_its_file_as_fit_reading_says(tmp_path):
    plain = fitted(tmp_path / "plain.npz", {"0": RAMP, "180": RAMP[::-1]})
    turned = {"R": np.hstack([RAMP**2, RAMP]).T, "L": np.hstack([RAMP, RAMP[::-1]]).T}
    reading = {"transpose": True, "columns": [1], "conditions": {"R": 0, "L": 180}}
    torch.testing.assert_close(fitted(tmp_path / "lab.npz", turned, fit_reading=reading), plain, atol=0, rtol=0)
