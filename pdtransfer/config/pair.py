"""What must hold between a prefiller's settings and a decoder's."""

from __future__ import annotations

from pdtransfer.config.settings import PDConfig


def conflicts(first: PDConfig, second: PDConfig) -> list[str]:
    """Why the two could not work together, each reason with its key and its fix."""
    found = []
    roles = (first.pd_role, second.pd_role)
    if {None, "cache"} & set(roles) or (roles[0] == roles[1] != "both"):
        found.append(
            f"pd_role: {roles[0] or 'unset'} and {roles[1] or 'unset'}; make one sender and the "
            "other receiver"
        )
    if first.chunk_size != second.chunk_size:
        found.append(f"chunk_size: {first.chunk_size} and {second.chunk_size}; make them equal")
    if first.pd_model_id != second.pd_model_id:
        found.append("pd_model_id: the two differ; give both sides the same one, or neither")
    if first.pd_secret != second.pd_secret:
        found.append("pd_secret: the two differ; give both sides the same secret")
    if not set(first.nixl_backends) & set(second.nixl_backends):
        found.append(
            f"nixl_backends: {list(first.nixl_backends)} and {list(second.nixl_backends)}; list "
            "one that both have"
        )
    return found
