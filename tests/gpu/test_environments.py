"""Compiled environments on a GPU give the CPU's steps, and the CPU's errors."""

import re

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import tropism as tp
from examples.quadrotor import Quadrotor
from tests.conformance import tiny
from tests.gpu import boat
from tests.gpu.test_runs import assert_close
from tropism.capture.trees import leaves
from tropism.cli.main import main
from tropism.devices import running_on
from tropism.errors import RunError
from tropism.gpu import rollouts
from tropism.gpu.stepper import Stepper

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CLASSIC = ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"]


def start(device, env=boat.Boat, algo="ppo", **settings):
    return tiny.start(algo, env, device=device, max_episode_steps=6, **settings)


def assert_same_rollouts(runs, steps):
    collectors = [run._agent.learner.collector for run in runs]
    with running_on(runs[0].policy.device):
        ours = collectors[0].collect(steps)
    theirs = collectors[1].collect(steps)
    assert ours.uploaded is not None
    assert ours.ended.any()
    for field in ("inputs", "log_probs", "ends", "final_obs", "episodes"):
        for pair in zip(leaves(getattr(ours, field)), leaves(getattr(theirs, field)), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)
    assert np.array_equal(*(each.batch.env_arrays.generators for each in collectors))
    return ours


def test_masks_parameters_time_limits_and_set_env_give_the_cpus_rollouts(gpu):
    runs = start(gpu, num_envs=35), start("cpu", num_envs=35)
    rollout = assert_same_rollouts(runs, 19)
    assert rollout.ends.terminated.any() and rollout.ends.truncated.any()
    for run in runs:
        run.set_env(currents=[1.0, -3.0])
    assert_same_rollouts(runs, 19)


@pytest.mark.parametrize("env", [*CLASSIC, Quadrotor])
def test_tasks_give_the_cpus_rollouts_at_length(env, gpu):
    assert_same_rollouts([start(gpu, env), start("cpu", env)], 20)


def test_nvidias_compiler_and_linker_take_the_kernel_at_length(gpu):
    next(start(gpu))
    kernel = next(iter([*rollouts._KERNELS.values()][-1]._kernel.overloads.values()))
    assert ".visible .entry" in kernel.library.get_asm_str()
    assert bytes(kernel.library.get_cubin().code).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("algo", "fault", "message"),
    [
        ("ppo", boat.OUT_OF_BOUNDS, r"(?s)IndexError.*boat.py\", line \d+\n +state\[int\(state\[2\]\)\] = 1.0"),
        ("ppo", boat.NAN, r"(?s)gave NaN.*np.sqrt\(-state"),
        ("es", boat.OVERFLOW, r"(?s)outgrown the 64 bits.*2\*\*62"),
    ],
)
def test_a_fault_in_mid_run_is_named_with_its_line(algo, fault, message, gpu):
    run = start(gpu, algo=algo)
    next(run)
    run.set_env(fault=fault)
    with pytest.raises(RunError, match=message):
        run.finish()


def test_what_only_the_cpu_does_as_python_does_is_left_to_it(gpu):
    with pytest.warns(UserWarning, match="stepped on the CPU.*an array that the same expression reads"):
        run = start(gpu, env_args={"fault": boat.OVERLAP}).finish()
    assert_close(run, start("cpu", env_args={"fault": boat.OVERLAP}).finish())


def test_steps_that_differ_from_the_cpus_are_not_learnt_from(gpu, monkeypatch):
    arguments = Stepper.arguments
    monkeypatch.setattr(Stepper, "arguments", lambda *given: (1, *arguments(*given)[1:]))  # another key for the seeds
    with pytest.warns(UserWarning, match="because a reset there is not what the CPU gives"):
        run = start(gpu).finish()
    assert_close(run, start("cpu").finish())


def test_numpys_arithmetic_on_numbers_and_small_arrays_is_compiled_at_length(gpu):
    def step(state, action, params, rng):
        push = np.zeros(3)
        push[0], push[1] = np.exp(action[0]) + np.floor(state[0]), np.power(np.abs(state[1]), 1.5)
        state[:] = 0.9 * state + 0.01 * push
        return -np.sqrt(np.sum(state**2)), False

    spaces = {"observation_space": Box(-9, 9, (3, 1), np.float64), "action_space": Box(-1, 1, (1,))}
    env = tp.compiled_env(boat.reset, step, boat.observe, state_size=3, **spaces)
    assert_same_rollouts([start(gpu, env), start("cpu", env)], 8)


def test_linear_algebra_is_named_with_its_line_at_length(gpu):
    def step(state, action, params, rng):
        return np.linalg.norm(state), False

    spaces = {"observation_space": Box(-9, 9, (3,)), "action_space": Box(-1, 1, (1,))}
    with pytest.warns(UserWarning, match=r"(?s)cannot be compiled there.*line \d+\n +return np.linalg.norm"):
        next(start(gpu, tp.compiled_env(boat.reset, step, boat.observe, state_size=3, **spaces)))


def test_a_function_that_cannot_be_compiled_there_is_named_with_its_line_at_length(gpu):
    def reset(state, params, rng):
        state[0] = rng.exponential()

    spaces = {"observation_space": Box(-9, 99, (1,)), "action_space": Box(-1, 1, (1,))}
    env = tp.compiled_env(reset, lambda s, a, p, r: (a[0], False), boat.observe, state_size=1, **spaces)
    with pytest.warns(UserWarning, match=r"(?s)cannot be compiled there.*line \d+\n +state\[0\] = rng.exponential"):
        run = start(gpu, env).finish()
    assert_close(run, start("cpu", env).finish())


def test_check_tries_a_task_on_the_gpu_at_length(gpu, capsys):
    def reset(state, params, rng):
        state[0] = rng.exponential()

    spaces = {"observation_space": Box(-9, 99, (1,)), "action_space": Box(-1, 1, (1,))}
    env = tp.compiled_env(reset, lambda s, a, p, r: (a[0], True), boat.observe, state_size=1, **spaces)
    gymnasium.register("NotForAGpu-v0", env)
    assert main(["check", "NotForAGpu-v0", "--steps", "50", "--device", gpu]) == 0
    assert re.search(r"(?s)device +cpu, unless.*warning: .*state\[0\] = rng.exponential", capsys.readouterr().out)
    assert main(["check", "CartPole-v1", "--steps", "50", "--device", gpu]) == 0
    assert "where its copies step too\n" in capsys.readouterr().out
