import numpy as np
import onnxruntime

import tropism as tp
from benchmarks import export


def test_the_three_others_follow_a_recurrent_policy_through_an_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "EPISODES", 1)
    policy = tp.train("ppo", export.ENV, core="gru", steps=1, eval_every=0, fused=False).policy
    tp.export(policy, tmp_path / "policy.onnx")
    gaps = np.array(list(export.gaps(policy, onnxruntime.InferenceSession(tmp_path / "policy.onnx"))))
    assert gaps.shape == (200, 3) and gaps.max() < 1e-5
