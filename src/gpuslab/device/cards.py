"""The machine's NVIDIA cards: what NVML says of each, under the number that CUDA gives it.

Nothing here starts CUDA in this process. That would fix its choice of cards, and keep its forks off them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
from typing import Any, Callable, Iterator, NamedTuple

import pynvml

_SECONDS_FOR_CUDA = 60
# Prints the UUID of each of CUDA's devices, and makes no context. Only the second version tells MIG instances apart.
_LIST_CUDA_DEVICES = """
import ctypes, uuid
cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
get_uuid, found = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid, ctypes.create_string_buffer(16)
if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
    raise SystemExit(1)
for number in range(count.value):
    if cuda.cuDeviceGet(ctypes.byref(device), number) or get_uuid(found, device):
        raise SystemExit(1)
    print(uuid.UUID(bytes=found.raw))
"""


class NvidiaCard(NamedTuple):
    """A whole card, or one MIG instance."""

    uuid: str
    name: str
    total_bytes: int  # 0 where NVML doesn't tell
    free_bytes: int
    processes: dict[int, int | None]  # the bytes that each holds, where the driver tells
    is_exclusive: bool
    is_prohibited: bool
    celsius: int | None
    slowdown_celsius: int | None
    capability: tuple[int, int] | None
    nvml_index: int  # of the whole card, in NVML and nvidia-smi
    mig_path: str | None  # an instance's other name: MIG-<card's UUID>/<GPU instance>/<compute instance>
    number: int | None = None  # CUDA's, as in device=cuda1
    is_number_guessed: bool = False
    is_under_mps: bool = False  # the one process of an exclusive card is then the server, which takes any number

    @property
    def takes_a_process(self) -> bool:
        return not (self.is_prohibited or (self.is_exclusive and self.processes and not self.is_under_mps))


def visible_cards() -> list[NvidiaCard]:
    """The cards that a CUDA program would see here, in CUDA's order. Empty where there is no driver."""
    cards = _all_cards()
    chosen = _named(cards)
    # CUDA leaves whole cards out once it sees a MIG instance, and only newer drivers show it a second one.
    chosen = [card for card in chosen if card.mig_path][:1] or chosen
    is_guessed = False
    if not _is_order_known(cards):
        by_uuid = {card.uuid[len("GPU-") :]: card for card in cards}
        told = _cuda_uuids(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"), *by_uuid)
        if told and all(uuid in by_uuid for uuid in told):
            chosen = [by_uuid[uuid] for uuid in told]
        else:
            is_guessed = True
    numbered = (card._replace(number=k, is_number_guessed=is_guessed) for k, card in enumerate(chosen))
    return [card for card in numbered if card.total_bytes]


def allowed_cards() -> list[NvidiaCard]:
    """The cards that a job may be put on. Unlike one CUDA program, separate jobs can use every MIG instance."""
    if any(entry.isdecimal() for entry in _entries() or ()):
        return visible_cards()
    return [card for card in _named(_all_cards()) if card.total_bytes]


def processes_beside(bus_id: str) -> tuple[int, int] | None:
    """How many processes compute on this card, or on our MIG instance of it; and how many cards NVML can reach."""
    with _nvml() as has_started:
        handle = has_started and _asked(pynvml.nvmlDeviceGetHandleByPciBusId, bus_id)
        uuid = handle and _asked(pynvml.nvmlDeviceGetUUID, handle)
    if not uuid:
        return None
    cards = _all_cards()
    # The instances of one card have the same bus id, and CUDA takes the first that it may.
    ours = [card for card in cards if card.uuid == uuid]
    ours += [card for card in _named(cards) if card.mig_path and card.mig_path.startswith(f"MIG-{uuid}/")]
    return (len(ours[0].processes), len(cards)) if ours else None


def _entries() -> list[str] | None:
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if setting is None else [entry.strip() for entry in setting.split(",")]


def _named(cards: list[NvidiaCard]) -> list[NvidiaCard]:
    """The cards in CUDA_VISIBLE_DEVICES, if its numbers count along the bus."""
    if (entries := _entries()) is None:
        return cards
    indices = sorted({card.nvml_index for card in cards})
    named: list[NvidiaCard] = []
    for entry in entries:
        if entry.isdecimal():
            matches = [card for card in cards if indices.index(card.nvml_index) == int(entry)]
        else:
            matches = [card for card in cards if _is_called(card, entry)]
        # As in CUDA, the list ends at its first invalid entry. Only a card's own instances may match together.
        if len({card.nvml_index for card in matches}) != 1 or (len(matches) > 1 and entry.startswith("MIG-")):
            break
        named += [card for card in matches if card not in named]
    return named


def _is_called(card: NvidiaCard, entry: str) -> bool:
    """A UUID may be cut short. An instance also answers to the UUID of its card."""
    uuid, _, instance = entry.partition("/")
    whole, _, own_instance = (card.mig_path or "").partition("/")
    if instance:
        return instance == own_instance and whole.startswith(uuid)
    return "-" in entry and (card.uuid.startswith(entry) or whole.startswith(f"MIG-{entry}"))


def _is_order_known(cards: list[NvidiaCard]) -> bool:
    """By default CUDA numbers cards fastest first, by a rule that NVIDIA doesn't publish."""
    entries = _entries()
    has_numbers = entries is None or any(entry.isdecimal() for entry in entries)
    if len(cards) < 2 or (not has_numbers and len(_named(cards)) < 2):
        return True
    is_by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return (is_by_bus or not has_numbers) and not any(card.mig_path for card in cards)


@functools.lru_cache(maxsize=None)
def _cuda_uuids(*cache_key: str | None) -> list[str]:
    """The UUIDs of CUDA's devices in its order, or none if it doesn't answer.

    The key is what the answer depends on; starting CUDA can take seconds.
    """
    command = [sys.executable, "-I", "-S", "-c", _LIST_CUDA_DEVICES]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_SECONDS_FOR_CUDA, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.split()


def _all_cards() -> list[NvidiaCard]:
    """In the order of the bus. NVML counts the cards that a cgroup forbids, and CUDA doesn't, so they are left out."""
    cards: list[NvidiaCard] = []
    with _nvml() as has_started:
        for index in range((has_started and _asked(pynvml.nvmlDeviceGetCount)) or 0):
            if whole := _asked(pynvml.nvmlDeviceGetHandleByIndex, index):
                cards += filter(None, (_asked(_card, index, whole, part) for part in _parts(whole)))
    return cards


def _parts(whole: object) -> list[Any]:
    """The handles of a card's MIG instances, or else its own."""
    mode = _asked(pynvml.nvmlDeviceGetMigMode, whole)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [whole]
    slots = range(_asked(pynvml.nvmlDeviceGetMaxMigDeviceCount, whole) or 0)
    return list(filter(None, (_asked(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, whole, slot) for slot in slots)))


def _card(index: int, whole: object, part: object) -> NvidiaCard:
    memory = _asked(pynvml.nvmlDeviceGetMemoryInfo, part)
    computing = _asked(pynvml.nvmlDeviceGetComputeRunningProcesses, part) or []
    mode = _asked(pynvml.nvmlDeviceGetComputeMode, whole)
    mig_path = None
    if part is not whole:
        instance = f"{pynvml.nvmlDeviceGetGpuInstanceId(part)}/{pynvml.nvmlDeviceGetComputeInstanceId(part)}"
        mig_path = f"MIG-{pynvml.nvmlDeviceGetUUID(whole)}/{instance}"
    return NvidiaCard(
        uuid=(_asked(pynvml.nvmlDeviceGetUUID, part) or mig_path) if mig_path else pynvml.nvmlDeviceGetUUID(whole),
        name=_asked(pynvml.nvmlDeviceGetName, part) or pynvml.nvmlDeviceGetName(whole),
        total_bytes=memory.total if memory else 0,
        free_bytes=memory.free if memory else 0,
        processes={process.pid: process.usedGpuMemory for process in computing},
        is_exclusive=mode in (pynvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS),
        is_prohibited=mode == pynvml.NVML_COMPUTEMODE_PROHIBITED,
        celsius=_asked(pynvml.nvmlDeviceGetTemperature, whole, pynvml.NVML_TEMPERATURE_GPU),
        slowdown_celsius=_asked(
            pynvml.nvmlDeviceGetTemperatureThreshold, whole, pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
        ),
        capability=_asked(pynvml.nvmlDeviceGetCudaComputeCapability, whole),
        nvml_index=index,
        mig_path=mig_path,
        is_under_mps=any(_is_mps_server(process.pid) for process in computing),
    )


def _is_mps_server(pid: int) -> bool:
    """The driver and the system may each know no name, as in a container. The system's has 15 letters."""
    import psutil

    name = _asked(pynvml.nvmlSystemGetProcessName, pid) or ""
    with contextlib.suppress(psutil.Error):
        name = name or psutil.Process(pid).name()
    return os.path.basename(name).startswith("nvidia-cuda-mps")


@contextlib.contextmanager
def _nvml() -> Iterator[bool]:
    has_started = bool(_asked(lambda: pynvml.nvmlInit() or True))
    try:
        yield has_started
    finally:
        if has_started:
            pynvml.nvmlShutdown()


def _asked(query: Callable[..., Any], *arguments: Any) -> Any:
    """The result of an NVML query, or None if it isn't supported."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
