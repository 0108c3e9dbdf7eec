"""The first part: builds the kernels that run here, and says what with."""

from headway.engine.hardware import compatibility
from tests.cuda import builds

if __name__ == "__main__":
    machine, toolkit = compatibility.this_machine(), compatibility.this_toolkit()
    cards = ", ".join(f"sm_{card}" for card in machine.cards) or "none"
    print(f"nvcc: {toolkit}; the driver's CUDA: {machine.driver or 'none'}; cards: {cards}")
    compatibility.check_cards(machine)
    compatibility.check_toolkit(machine, toolkit)
    builds.build([builds.EMULATOR if builds.emulated() else builds.EXTENSION])
