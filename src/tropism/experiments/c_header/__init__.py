"""A policy as one C99 header, which acts as `policy.act` does and needs only math.h."""

import copy
import warnings
from pathlib import Path

from tropism import storage
from tropism.errors import UsageError
from tropism.experiments.c_header.check import check, working_compiler
from tropism.experiments.c_header.layout import Layout
from tropism.experiments.c_header.step import refuse
from tropism.experiments.c_header.text import header_text, identifier
from tropism.policy import Policy
from tropism.policy.policy import MIXED


def write_header(policy: Policy, path: Path) -> str | None:
    """Write the header. Returns the compiler with which it was checked against the policy, if there was one."""
    if MIXED in policy.notes:
        refuse("it must mix its play, and a header acts greedily")
    for leaf in policy.observer.images:
        refuse(f"it has an image at {leaf}")
    for leaf, padded in policy.observer.observations.sets.items():
        refuse(f"it has a {type(padded.space).__name__} at {leaf}")
    for name, values in policy.state_dict().items():
        if values.isnan().any() or (values.isinf().any() and name in dict(policy.named_parameters())):
            raise UsageError(f"The policy holds NaN or infinity in {name}. Export one from before it diverged.")
    policy = copy.deepcopy(policy).cpu().float().requires_grad_(False).eval()
    name, layout, compiler = identifier(path.stem), Layout(policy), working_compiler()
    text = header_text(policy, layout, name, checked=compiler is not None)
    if compiler:
        check(text, name, policy, layout, compiler)
    storage.write_text(path, text)
    if not compiler:
        warnings.warn(
            f"{path} was not checked against the policy, since there is no working C compiler here. "
            "To have it checked, put cc, gcc or clang on the PATH and export again.",
            stacklevel=3,
        )
    if layout.too_fine:
        warnings.warn(
            f"A float is too coarse for {', '.join(layout.too_fine)}, so {name}_act can differ from the policy. "
            f"Call {name}_act_double, which takes and gives doubles.",
            stacklevel=3,
        )
    return compiler
