"""Models on the Hugging Face hub, as `owner/name` or `owner/name:Q4_K_M`."""

import inferloom
from inferloom.loader import Loader
from inferloom_hub import _loader


@inferloom.hookimpl
def inferloom_loaders() -> list[Loader]:
    return [
        Loader(
            name="hub",
            description="a hub id (owner/name, or owner/name:Q4_K_M for a GGUF)",
            accepts=_loader.accepts,
            load=_loader.load,
            has_revisions=True,
            priority=-1,  # many things look like an id, so more specific loaders come first
        )
    ]
