import gymnasium as gym
import numpy as np
import pytest

from tropism import analysis
from tropism.analysis import Add, AddMass, CurlField, Cut, Push, Weaken
from tropism.errors import UsageError

mujoco = pytest.importorskip("mujoco")

PUCK = """<mujoco><option gravity="0 0 0" timestep="0.001"/><worldbody><body>
  <joint name="x" type="slide" axis="1 0 0"/><joint name="y" type="slide" axis="0 1 0"/>
  <geom size="0.01" mass="2"/><site name="hand"/>
</body></worldbody><actuator><motor name="along" joint="x"/><motor name="across" joint="y"/></actuator></mujoco>"""
LEVER = """<mujoco><worldbody><body name="arm"><joint name="j" type="ball"/>
  <geom type="box" pos="0.1 0 0" size="0.1 0.02 0.01" mass="1"/><site name="hand" pos="0.2 0.05 0.03"/>{}
</body></worldbody><actuator><motor joint="j" gear="0 1 0"/></actuator></mujoco>"""


def task(xml):
    return gym.make("tropism/Track-v1", xml=xml, speeds=[1], radius=1e-4, duration=0.4, start_noise=0, pose_tolerance=1)


def steady(policy_for, env, action):
    """A policy that always takes one action."""
    policy = policy_for(env)
    policy.mlp[-1].weight.data[:] = 0
    policy.mlp[-1].bias.data[: len(action)] = policy.mlp[-1].bias.new_tensor(action)
    return policy


def moved(effect):
    return (effect.perturbed["position"] - effect.baseline["position"])[0, :, 0]


def test_a_pulse_gives_its_impulse_and_pushes_add_up(policy_for):
    env = task(PUCK)
    policy = steady(policy_for, env, [0.0, 0.0])
    halves = [Push("hand", (0, 1, 0), start=5, stop=10)] * 2
    velocity = np.diff(moved(analysis.perturb(policy, env, *halves)), axis=0) / 0.02
    assert not velocity[:4].any()
    assert velocity[9:] == pytest.approx(np.tile([0, 2 * 0.1 / 2, 0], (10, 1)))  # 2 N for 0.1 s on 2 kg


def test_a_curl_field_turns_the_motion_to_its_left_and_does_no_work(policy_for):
    env = task(PUCK)
    policy = steady(policy_for, env, [0.0, 0.0])
    effect = analysis.perturb(policy, env, Push("hand", (100, 0, 0), stop=1), CurlField("hand", 4.0, start=1))
    x, y, _ = np.diff(effect.perturbed["position"][0, :, 0], axis=0).T / 0.02
    assert np.hypot(x, y) == pytest.approx(1.0, abs=0.01)
    assert np.diff(np.arctan2(y, x)) / 0.02 == pytest.approx(4.0 / 2, abs=0.01)


@pytest.mark.parametrize(
    "change, share", [(AddMass("hand", 6.0), 0.25), (Weaken(0.25), 0.25), (Weaken(0.0, muscles="across"), 1.0)]
)
def test_mass_and_weakness_slow_the_body_in_proportion(policy_for, change, share):
    env = task(PUCK)
    effect = analysis.perturb(steady(policy_for, env, [1.0, 0.0]), env, change)
    before, after = (np.diff(run["position"][0, :, 0, 0], 2) for run in (effect.baseline, effect.perturbed))
    assert before.min() > 0 and after == pytest.approx(share * before)


def test_an_added_mass_is_the_same_as_one_built_into_the_model(policy_for):
    env, built = task(LEVER.format("")), task(LEVER.format('<geom pos="0.2 0.05 0.03" size="1e-4" mass="0.7"/>'))
    policy = steady(policy_for, env, [0.5])
    effect = analysis.perturb(policy, env, AddMass("hand", 0.7))
    assert effect.distance("position").max() > 0.01
    assert effect.perturbed["position"] == pytest.approx(analysis.record(policy, built)["position"], abs=1e-5)


def test_a_weakened_muscle_pulls_less_and_the_body_is_whole_afterwards(reach, policy_for):
    policy = steady(policy_for, reach, [1.0, -1.0, -1.0, -1.0, -1.0, -1.0])
    muscle, baseline = reach.unwrapped.muscles[0], analysis.record(policy, reach)
    paralysed = analysis.perturb(policy, reach, Weaken(0, muscles=[muscle]), AddMass("hand", 1), baseline=baseline)
    whole, weak = (np.ptp(run["position"], axis=1).max() for run in (baseline, paralysed.perturbed))
    assert weak < whole / 10
    assert np.array_equal(analysis.record(policy, reach)["position"], baseline["position"])


@pytest.mark.parametrize("site, other", [("obs", Push("hand", (5, 0, 0))), ("readout", Add("state", 0.5))])
def test_a_cut_site_hides_other_perturbations_and_alone_changes_nothing(reach, policy_for, site, other):
    policy = policy_for(reach)
    assert analysis.perturb(policy, reach, other).distance("actions").max() > 1e-3
    assert not analysis.perturb(policy, reach, other, Cut(site)).distance("actions").any()
    assert not analysis.perturb(policy, reach, Cut(site)).distance("position").any()


@pytest.mark.parametrize(
    "wrong, complaint",
    [
        (lambda: Push("hnad", (1, 0, 0), start=500), "Did you mean 'hand'"),
        (lambda: Push("world", (1, 0, 0)), "fixed to the world"),
        (lambda: Push("hand", (1, 0)), "three finite numbers"),
        (lambda: Push("hand", (1, 0, 0), start=0.2), "whole steps"),
        (lambda: CurlField("hand", 1, (0, 0, 0)), "cannot be zero"),
        (lambda: AddMass("hand", -1), "above 0"),
        (lambda: Weaken(50), "from 0 to 1"),
        (lambda: Weaken(0.5, muscles=["biceps?"]), "no muscle named"),
    ],
)
def test_a_wrong_experiment_is_refused(reach, policy_for, wrong, complaint):
    intact = reach.unwrapped.limb.model
    with pytest.raises(UsageError, match=complaint):
        analysis.perturb(policy_for(reach), reach, wrong())
    assert reach.unwrapped.limb.model is intact and reach.unwrapped.limb.load is None


def test_a_task_with_no_body_is_refused(policy_for):
    env = gym.make("Pendulum-v1")
    with pytest.raises(UsageError, match="Push acts on the body"):
        analysis.perturb(policy_for(env), env, Push("hand", (1, 0, 0)))


def test_a_body_is_loaded_at_its_centre_of_mass_and_a_late_experiment_warns(policy_for):
    env = task(LEVER.format('<site name="middle" pos="0.1 0 0"/>'))
    policy = steady(policy_for, env, [0.0])
    by_body, by_site = (moved(analysis.perturb(policy, env, Push(at, (0, 1, 0)))) for at in ("arm", "middle"))
    assert by_body.any() and by_body == pytest.approx(by_site)
    with pytest.warns(UserWarning, match="does nothing: every episode ends by step 20"):
        analysis.perturb(policy, env, Push("arm", (0, 1, 0), start=20))
