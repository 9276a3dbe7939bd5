"""Which of a Manager's steps are the best, and which may go."""

from typing import Any

Manifests = dict[int, dict[str, Any] | None]
"""By step, from the oldest. A damaged step has None."""


def _saved_mode(manifests: Manifests) -> str | None:
    """The mode of the newest step that was saved with one."""
    modes = [manifest.get("mode") for manifest in manifests.values() if manifest]
    return next((mode for mode in reversed(modes) if mode in ("min", "max")), None)


def ranked(manifests: Manifests, mode: str | None) -> list[int]:
    """The steps that have a metric, from the best. Of equal ones the earliest wins."""
    sign = -1 if (mode or _saved_mode(manifests)) == "max" else 1
    metrics = {step: manifest["metric"] for step, manifest in manifests.items() if manifest}
    scored = [(sign * metric, step) for step, metric in metrics.items() if metric is not None]
    return [step for _, step in sorted(scored)]


def expired(manifests: Manifests, keep: int, keep_best: int, mode: str | None) -> list[int]:
    """The steps that are neither recent nor the best. Damaged ones do not count towards `keep`."""
    whole = {step: manifest for step, manifest in manifests.items() if manifest}
    recent = list(whole)[-keep:]
    best = ranked(manifests, mode)[:keep_best]
    is_unsaid = any("mode" not in manifest and manifest["metric"] is not None for manifest in whole.values())
    if is_unsaid and not (mode or _saved_mode(manifests)):
        best += ranked(manifests, "max")[:keep_best]  # Either end may be the one that its run meant.
    return [step for step in manifests if recent and step < recent[0] and step not in best]
