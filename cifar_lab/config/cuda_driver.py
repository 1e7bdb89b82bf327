"""Which GPUs torch can really use, and why not the others."""

import functools
import os
import re
import warnings

import torch


@functools.cache
def _driver() -> tuple[int, str | None]:
    """The number of GPUs, by the driver itself, and its complaint if it has one."""
    if not torch.backends.cuda.is_built():
        return 0, None
    # torch.cuda.is_available() asks NVML once Lightning is imported, and that counts any GPU.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch._C._cuda_getDeviceCount()
    if count or not caught:
        return count, None
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Lightning would touch them even in a CPU run
    said = str(caught[0].message).removeprefix("CUDA initialization: ")
    if "too old" in said:
        return 0, (
            f"the NVIDIA driver is too old for this torch, which is built for CUDA "
            f"{torch.version.cuda}. Update the driver, or install a torch for an older CUDA"
        )
    return 0, f"CUDA does not start: {re.split(r'[.(]', said)[0].strip()}. Check with nvidia-smi"


def hide_broken_gpus() -> None:
    _driver()


def gpu_problem() -> str | None:
    """Why a GPU that is present cannot be used, with the remedy."""
    count, problem = _driver()
    if not count or torch.version.hip:
        return problem
    capabilities = [torch.cuda.get_device_capability(index) for index in range(count)]
    return too_old(max(capabilities), torch.cuda.get_arch_list())


def too_old(capability: tuple[int, int], built_for: list[str]) -> str | None:
    own = 10 * capability[0] + capability[1]
    oldest = min((int(re.sub(r"\D", "", name)) for name in built_for), default=0)
    if own >= oldest:
        return None
    return (
        f"this torch needs a GPU of sm_{oldest} or later, and the GPU is sm_{own}. "
        "Install a torch for an older CUDA, which supports older GPUs"
    )


def gpu_count() -> int:
    return 0 if gpu_problem() else _driver()[0]
