"""What `rankwise info` says about JAX's version and the patches. It runs in the trial process."""

from collections.abc import Iterator

from rankwise._jax import versions
from rankwise._jax.patch import State
from rankwise._jax.patches import PATCHES


def findings() -> Iterator[tuple[str, str]]:
    """Labels with their texts."""
    names = {state: [name for name, p in PATCHES.items() if p.state is state] for state in State}
    installed = names.pop(State.INSTALLED)
    others = [f"{state.value}: {', '.join(found)}" for state, found in names.items() if found]
    yield "patches", "; ".join([f"{len(installed)} installed", *others])
    for name in names[State.UNFIT]:
        patch = PATCHES[name]
        if patch.refusal:
            yield "problem", patch.complaint()
        else:
            lost = f"Results stay right, but it no longer holds that {patch.purpose}."
            yield "warning", f"the patch {name} is skipped ({patch.cause}). {lost}"
    if complaint := versions.untested():
        yield "warning", complaint
