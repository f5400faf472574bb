"""All that can be checked of the GPU's code on a machine that has none."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import tropism as tp
from tropism.cli.main import main
from tropism.gpu import generator
from tropism.kernels.pcg import WORDS, as_numpy
from tropism.runs.defaults import resolve

needs_the_extra = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the `cuda` extra")
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


def python(*arguments, **variables):
    folder, env = Path(__file__).parents[1], os.environ | variables
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_the_extra
@no_gpu
@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this PyTorch cannot have a device written in Python")
def test_the_gpus_tests_pass_on_a_mock(request):
    python("pytest", "-q", "tests/gpu", *["--long"] * request.config.getoption("long"), TROPISM_MOCK_GPU="1")


@needs_the_extra
def test_the_kernel_gives_the_cpus_steps_in_numbas_simulator():
    python("tests.gpu.simulated", NUMBA_ENABLE_CUDASIM="1")


@pytest.mark.parametrize("seed", [0, 7, 2**31 - 1, 2**62 + 5])
def test_the_gpus_generator_is_numpys(seed):
    ours, theirs = generator.Generator(np.zeros(WORDS, np.int64)), np.random.default_rng(seed)
    draws = [("random",), ("uniform", -2, 5), ("normal", 1, 3), ("integers", 4, 5), ("integers", -3, 8)]
    draws += [("integers", 0, count) for count in (3 * 2**30, 2**32, 2**32 + 1, 3 * 2**61)]
    with np.errstate(over="ignore"):
        generator.seed_words(ours.words, seed)
        for name, *arguments in draws * 20 + [("standard_normal",)] * 4000:
            whole = map(np.int64, arguments)
            assert getattr(ours, name)(*whole) == pytest.approx(getattr(theirs, name)(*arguments), rel=1e-15, abs=0)
    assert as_numpy(ours.words).bit_generator.state["state"] == theirs.bit_generator.state["state"]


@no_gpu
def test_with_no_gpu_the_error_is_clear_and_nothing_is_written(tmp_path):
    with pytest.raises(tp.UsageError, match=r"device='cuda' is not available here.*device='cpu'"):
        tp.train("ppo", "CartPole-v1", device="cuda", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("algo", "env", "given", "expected"),
    [
        ("ppo", "CartPole-v1", {}, {"steps": 6_400_000, "num_envs": 512, "minibatch_size": 8192, "lr": 3e-3}),
        ("ppo", "CartPole-v1", {"steps": 10**9, "lr": 1e-4}, {"steps": 10**9, "num_envs": 4096, "lr": 1e-4}),
        ("es", "Acrobot-v1", {}, {"steps": 128_000_000, "population": 2048}),
        ("es", "Acrobot-v1", {"hidden": (508, 508)}, {"steps": 64_000_000, "population": 1024}),  # so that they fit
        ("es", "Acrobot-v1", {"network": "some:network"}, None),
        ("ppo", "CartPole-v1", {"init_from": "trained"}, None),
        ("ppo", "CartPole-v1", {"steps": 300_000}, None),  # too few for larger iterations
        ("ppo", "CartPole-v1", {"num_envs": 4096}, {"num_envs": 4096, "steps": 51_200_000, "minibatch_size": 65_536}),
        ("ppo", "CartPole-v1", {"num_envs": 4096, "steps": 10**7}, {"num_envs": 4096, "minibatch_size": 8192}),
        ("es", "Acrobot-v1", {"population": 1000}, {"population": 1000, "steps": 32_000_000}),
        ("ppo", "CartPole-v1", {"num_envs": 16}, None),
        ("ppo", "CartPole-v1", {"backend": "sync"}, None),
        ("ppo", "Taxi-v4", {}, None),
        ("sac", "Pendulum-v1", {}, None),
    ],
)
def test_defaults_grow_only_where_the_gpu_steps_the_task(algo, env, given, expected):
    on_gpu, on_cpu = (
        resolve(algo, env, given | {"device": name})[0].model_dump(exclude={"device"}) for name in ("cuda", "cpu")
    )
    assert (expected or on_cpu).items() <= on_gpu.items()


@pytest.mark.parametrize(("env", "advice"), [("CartPole-v1", "cuda for many millions"), ("Taxi-v4", "cpu, unless")])
def test_check_says_which_device_suits_a_task(env, advice, capsys):
    main(["check", env, "--steps", "50"])
    assert advice in capsys.readouterr().out
