"""Whether NVIDIA's driver, nvcc, the cards and a wheel of paddlepaddle-gpu fit together.

`make install DEVICE=gpu` runs this file before anything is installed, so it uses only the standard
library. It prints the wheel to install, or else says what to change.
"""

import ctypes
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

OLDEST_CAPABILITY = 80
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # In the driver's CUdevice_attribute.


class Cuda(NamedTuple):
    """A version of CUDA. A program runs on any driver of its own major version, or a later one."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @classmethod
    def from_number(cls, number: int) -> "Cuda":
        """12060 is 12.6."""
        return cls(number // 1000, number % 1000 // 10)

    @property
    def driver(self) -> str:
        """What it needs, in the words of nvidia-smi's first line."""
        release = {12: "525", 13: "580"}.get(self.major)
        return f"driver {release} or newer" if release else f"a driver for CUDA {self.major}"


OLDEST_TOOLKIT = Cuda(12, 0)
BLACKWELL_TOOLKIT = Cuda(12, 8)


class Wheel(NamedTuple):
    name: str  # Its folder in Paddle's index.
    cuda: Cuda
    architectures: Sequence[int]


# The oldest first. Paddle publishes no list of architectures, so these follow its users' reports.
# An installed wheel is asked for its own.
WHEELS = (
    Wheel("cu126", Cuda(12, 6), (80, 90)),
    Wheel("cu129", Cuda(12, 9), (80, 90, 100, 120)),
    Wheel("cu130", Cuda(13, 0), (80, 90, 100, 120)),
)


class Machine(NamedTuple):
    driver: Cuda | None  # The newest CUDA that it knows.
    cards: Sequence[int]  # Their architectures: 90 for sm_90.
    memories: Sequence[int] = ()  # Their bytes.

    def only(self, gpu: int) -> "Machine":
        return Machine(self.driver, self.cards[gpu : gpu + 1])


class MismatchError(Exception):
    """Its message says what to change."""


def runs_on(architectures: Sequence[int], card: int) -> bool:
    """Paddle's rule: it must have code for the card, or for the first card of its generation."""
    return card in architectures or card // 10 * 10 in architectures


def check_cards(machine: Machine) -> None:
    if machine.driver and machine.driver.major < OLDEST_TOOLKIT.major:
        raise MismatchError(
            f"the driver is for CUDA {machine.driver}: install {OLDEST_TOOLKIT.driver}"
        )
    for number, card in enumerate(machine.cards):
        if card < OLDEST_CAPABILITY:
            raise MismatchError(
                f"GPU {number} is sm_{card}, and Headway needs sm_{OLDEST_CAPABILITY} or newer: "
                "hide it with CUDA_VISIBLE_DEVICES, or run `make install DEVICE=cpu`"
            )


def check_toolkit(machine: Machine, toolkit: Cuda) -> None:
    """Of the nvcc that builds the CUDA extension, whose runtime becomes part of it."""
    driver = machine.driver
    if toolkit < OLDEST_TOOLKIT:
        raise MismatchError(
            f"nvcc is {toolkit}: install a CUDA toolkit of {OLDEST_TOOLKIT} or newer"
        )
    if driver and toolkit.major > driver.major:
        raise MismatchError(
            f"nvcc is {toolkit}, but the driver is for CUDA {driver}: install {toolkit.driver}, "
            f"or put the nvcc of CUDA {driver.major} first on the PATH"
        )
    for card in machine.cards:
        if card >= 100 and toolkit < BLACKWELL_TOOLKIT:
            raise MismatchError(
                f"nvcc is {toolkit}, which cannot compile for sm_{card}: "
                f"install a CUDA toolkit of {BLACKWELL_TOOLKIT} or newer"
            )


def check_wheel(machine: Machine, wheel: Wheel) -> None:
    if fault := _fault(machine, wheel):
        fitting = _best_wheel(machine, machine.driver or wheel.cuda)
        way_out = "no published wheel fits: build paddlepaddle-gpu from its source"
        if fitting and fitting.name != wheel.name:
            way_out = f"run `make install DEVICE=gpu PADDLE_CUDA={fitting.name}`"
        raise MismatchError(f"Paddle's {wheel.name} wheel {fault}; {way_out}")


def choose_wheel(machine: Machine, toolkit: Cuda | None, wanted: str = "") -> str:
    """With no driver, the install is for another machine, which must be able to run nvcc's code."""
    check_cards(machine)
    if toolkit is None:
        raise MismatchError("nvcc is not on the PATH: install the CUDA toolkit")
    check_toolkit(machine, toolkit)
    if not wanted:
        wheel = _best_wheel(machine, machine.driver or toolkit) or WHEELS[-1]
    elif named := re.fullmatch(r"cu(\d\d)(\d)", wanted):
        known = {wheel.name: wheel for wheel in WHEELS}
        wheel = known.get(wanted) or Wheel(wanted, Cuda(*map(int, named.groups())), machine.cards)
    else:
        raise MismatchError(f"PADDLE_CUDA is {wanted!r}; it must look like {WHEELS[-1].name}")
    check_wheel(machine, wheel)
    if not machine.driver and toolkit.major > wheel.cuda.major:
        raise MismatchError(
            f"PADDLE_CUDA is {wheel.name}, but nvcc is {toolkit}, so the kernels would still need "
            f"{toolkit.driver}: put the nvcc of CUDA {wheel.cuda.major} first on the PATH"
        )
    return wheel.name


def _fault(machine: Machine, wheel: Wheel) -> str:
    if machine.driver and wheel.cuda.major > machine.driver.major:
        return f"needs {wheel.cuda.driver}, but the driver is for CUDA {machine.driver}"
    lacking = [card for card in machine.cards if not runs_on(wheel.architectures, card)]
    return f"has no code for sm_{lacking[0]}" if lacking else ""


def _best_wheel(machine: Machine, cuda: Cuda) -> Wheel | None:
    """Of those that fit, the newest that is no newer than `cuda`, or else the oldest."""
    fitting = [wheel for wheel in WHEELS if not _fault(machine, wheel)]
    older = [wheel for wheel in fitting if wheel.cuda <= cuda]
    return older[-1] if older else next(iter(fitting), None)


def this_machine() -> Machine:
    """With no working driver there is no card. It opens no context, which would hold some of a
    card's memory."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Machine(None, [])
    version, count, device, major, minor = (ctypes.c_int() for _ in range(5))
    if driver.cuDriverGetVersion(ctypes.byref(version)) or not version.value:
        return Machine(None, [])
    cards, memories, size = [], [], ctypes.c_size_t()
    if not driver.cuInit(0) and not driver.cuDeviceGetCount(ctypes.byref(count)):
        for number in range(count.value):
            if (
                driver.cuDeviceGet(ctypes.byref(device), number)
                or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
                or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
                or driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
            ):
                return Machine(Cuda.from_number(version.value), [])
            cards.append(10 * major.value + minor.value)
            memories.append(size.value)
    return Machine(Cuda.from_number(version.value), cards, memories)


def this_toolkit() -> Cuda | None:
    try:
        text = subprocess.check_output(["nvcc", "--version"], text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    release = re.search(r"release (\d+)\.(\d+)", text)
    return Cuda(*map(int, release.groups())) if release else None


def main(wanted: str = "") -> None:
    machine = this_machine()
    try:
        wheel = choose_wheel(machine, this_toolkit(), wanted)
    except MismatchError as error:
        sys.exit(str(error))
    if not machine.cards:
        print(
            f"No GPU is visible, so the {wheel} wheel is not checked against one.", file=sys.stderr
        )
    print(wheel)


if __name__ == "__main__":
    main(*sys.argv[1:])
