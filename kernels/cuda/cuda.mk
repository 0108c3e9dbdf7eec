# The GPU install and the CUDA tests. Nothing here runs unless it is asked for.

CUDA_SOURCES := $(wildcard kernels/cuda/*.cu)
CUDA_FORMATTED := $(CUDA_SOURCES) $(wildcard tests/cuda/emulator/*.cpp tests/cuda/emulator/*.h)
NEED_NVCC := command -v nvcc >/dev/null || { echo "nvcc is not on the PATH: install the CUDA toolkit"; exit 1; }

# An environment stays what it was installed as, until DEVICE on the command line says otherwise.
DEVICE := $(if $(wildcard .venv/.device-gpu),gpu,cpu)
ifeq ($(filter cpu gpu,$(DEVICE)),)
$(error DEVICE is "$(DEVICE)"; it must be cpu or gpu)
endif

# Paddle publishes its GPU wheels on its own index, one for each CUDA version.
PADDLE_CUDA ?= cu130
PADDLE_INDEX ?= https://www.paddlepaddle.org.cn/packages/stable/$(PADDLE_CUDA)/
PADDLE_GPU ?= paddlepaddle-gpu==3.3.1

.PHONY: test-cuda

test-cuda: .venv/.extra-test .venv/.extra-cuda-test
	@$(NEED_NVCC)
	$(BIN)/python -m tests.cuda --no-benchmark $(ARGS)

# The two Paddles own the same files, so the old one goes before the new one comes.
.venv/.device-%: .venv/pyvenv.cfg
	@$(if $(filter gpu,$*),$(NEED_NVCC))
	@$(BIN)/python -m pip uninstall --quiet --quiet --yes paddlepaddle$(if $(filter cpu,$*),-gpu)
	@rm -f .venv/.device-* .venv/.installed
	@touch $@

.venv/.installed: .venv/.device-$(DEVICE)

ifeq ($(DEVICE),gpu)
.venv/.installed: $(CUDA_SOURCES) kernels/cuda/module.cmake

# No extra can take a dependency away, so the others are installed by name. Only Paddle's own wheel
# comes from its index; the last command adds what that wheel needs from the usual one.
define INSTALL_PROJECT
$(PIP) --no-deps --index-url $(PADDLE_INDEX) $(PADDLE_GPU)
$(PIP) --no-deps --editable . --config-settings cmake.define.HEADWAY_CUDA=ON
$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*(d for d in project["dependencies"] if not d.startswith("paddlepaddle")), sep="\n")' \
	> .venv/requirements.txt
$(PIP) --constraint constraints.txt --requirement .venv/requirements.txt $(PADDLE_GPU)
endef
else
INSTALL_PROJECT = $(PIP) --constraint constraints.txt --editable .
endif
