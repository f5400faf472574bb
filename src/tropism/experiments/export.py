"""A policy as one file that acts without Tropism. The file's name says in which format."""

from tropism import storage
from tropism.errors import UsageError
from tropism.experiments.c_header import write_header
from tropism.experiments.onnx_model import write_onnx
from tropism.policy import Policy
from tropism.runs import saved


def export(policy: Policy, path: saved.PathLike) -> None:
    """Write a policy's greedy actions as an ONNX file (`policy.onnx`) or as a C99 header (`policy.h`).

    The normaliser, the action scaling, masks and the recurrent state are all inside. ONNX also takes images.
    The file is tried against the policy before it is written: in onnxruntime, or with a C compiler.
    If there is no compiler, the header is written with a warning.
    """
    if not isinstance(policy, Policy):
        raise UsageError(f"export takes a policy, from run.policy or tropism.load, not a {type(policy).__name__}.")
    path = storage.destination(path, ".h", ".onnx")
    if path.suffix.lower() == ".h":
        write_header(policy, path)
    else:
        write_onnx(policy, path)
