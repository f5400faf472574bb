"""The header's text: its comment, its sizes and its two functions, around the statements of one `Step`."""

import hashlib
import re
import textwrap

from tropism.actions import Part
from tropism.capture.c_source import literal
from tropism.experiments.c_header.layout import Layout, as_float
from tropism.experiments.c_header.step import ROUTINES, Step
from tropism.policy import Policy
from tropism.version import __version__

_CODE = """
#include <math.h>
#include <stdbool.h>

{sizes}

#ifndef $NAME_API
#define $NAME_API static inline
#endif
{definitions}

$NAME_API void $name_act_double(const double *obs, const bool *mask, float *state, double *action) {{
{statements}
}}

$NAME_API void $name_act(const float *obs, const bool *mask, float *state, float *action) {{
    double seen[$NAME_OBS_SIZE], chosen[$NAME_ACTION_SIZE];
    for (int i = 0; i < $NAME_OBS_SIZE; i++) seen[i] = (double)obs[i];{constants}
    $name_act_double(seen, mask, state, chosen);
    for (int i = 0; i < $NAME_ACTION_SIZE; i++) action[i] = (float)chosen[i];
}}
"""


def identifier(stem: str) -> str:
    """A file's stem as the start of C names. C and C++ reserve leading and doubled underscores."""
    name = "_".join(re.findall("[A-Za-z0-9]+", stem))
    return name if name[:1].isalpha() else f"policy_{name}".rstrip("_")


def header_text(policy: Policy, layout: Layout, name: str, checked: bool) -> str:
    step, actions = Step(policy, layout), policy.actions
    statements = textwrap.indent("\n".join(step.statements).strip(), "    ")
    sizes = {
        "OBS_SIZE": layout.obs_size,
        "STATE_SIZE": layout.state_size,
        "ACTION_SIZE": actions.size,
        "MASK_SIZE": actions.logits or None,
        "REWARD_INDEX": layout.reward,
    }
    code = _CODE.format(
        sizes="\n".join(f"#define $NAME_{key} {size}" for key, size in sizes.items() if size is not None),
        definitions="\n".join([*step.tables, ROUTINES]),
        statements=statements,
        constants="".join(
            f"\n    if (seen[{index}] == {literal(as_float(value), 'double')}) seen[{index}] = {value!r};"
            " /* a constant, before it was rounded to a float */"
            for index, value in layout.constants.items()
        ),
    )
    code = code.replace("$name", name).replace("$NAME", name.upper())
    # Named for its contents, so that two policies under one name are a compiler error, and neither is dropped.
    guard = f"{name.upper()}_H_{hashlib.sha256(code.encode()).hexdigest()[:12].upper()}"
    stack = 4 * step.local_floats + 8 * (layout.obs_size + actions.size)
    comment = "\n".join(f" * {_harmless(line)}".rstrip() for line in _manual(policy, layout, name, checked, stack))
    return f"/*\n{comment}\n */\n#ifndef {guard}\n#define {guard}\n{code}\n#endif\n"


def _manual(policy: Policy, layout: Layout, name: str, checked: bool, stack: int) -> list[str]:
    origin = ", ".join(f"{key} {policy.notes[key]}" for key in ("algo", "env", "steps") if policy.notes.get(key))
    lines = [
        f"A greedy policy, written by Tropism {__version__}" + (f": {origin}." if origin else "."),
        "It was compiled and checked against the policy." if checked else "It was NOT checked against the policy.",
        "",
        f"    void {name}_act(const float *obs, const bool *mask, float *state, float *action);",
        f"    void {name}_act_double(const double *obs, const bool *mask, float *state, double *action);",
        "",
    ]
    if wrappers := policy.notes.get("task", {}).get("wrappers"):
        lines += [f"The environment below is the one behind wrappers that are not here: {', '.join(wrappers)}.", ""]
    if layout.too_fine:
        lines += [f"Call {name}_act_double: a float is too coarse for {', '.join(layout.too_fine)}.", ""]
    lines.append("obs     The observation in the environment's units. Each part is flat, with its last axis fastest.")
    lines.append("        A Discrete or MultiDiscrete entry is its own value, not one-hot. A bit is 0 or 1.")
    for path, part in layout.obs.items():
        place = f"{part.start}..{part.stop - 1}" if part.stop - part.start > 1 else part.start
        lines.append(f"          [{place}] {path}: {layout.leaves[path]}")
    if layout.reward is not None:
        lines.append(f"          [{layout.reward}] the last step's reward, which is ignored at an episode's start")
    if policy.actions.continuous:
        lines.append("mask    Unused. Pass NULL.")
    else:
        lines.append("mask    True where an action is legal, or NULL if all are. The groups of all discrete parts lie")
        lines.append("        end to end, and a MultiBinary has an (off, on) pair for each entry.")
        if policy.notes.get("masked"):
            lines.append("        This policy was trained with masks, so pass one on every call.")
    if policy.recurrent:
        lines.append("state   Zeros at an episode's start. Each call moves it on, in place.")
    else:
        lines.append("state   Unused, since this policy has no memory. It may be NULL.")
    return [
        *lines,
        f"action  The action, flat, in the environment's units: {policy.action_space}",
        *(_action_part(part, layout) for part in layout.parts if part.route),
        "",
        f"Nothing is allocated, and nothing is kept between calls but `state`. Local arrays take {stack} bytes.",
        f"Link with -lm. To give the two functions external linkage, define {name.upper()}_API as nothing.",
    ]


def _action_part(part: Part, layout: Layout) -> str:
    first, size = layout.action[part.columns.start], part.columns.stop - part.columns.start
    return f"          [{f'{first}..{first + size - 1}' if size > 1 else first}] {'.'.join(map(str, part.route))}"


def _harmless(line: str) -> str:
    """One line of ASCII. A key or an id could otherwise close the comment, open another, or spell a trigraph."""
    line = re.sub(r"\s*\n\s*", " ", line).encode("unicode_escape").decode()
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line)
