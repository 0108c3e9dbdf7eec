# The GPU install and the CUDA tests. Nothing here runs unless it is asked for.

CUDA_SOURCES := $(wildcard kernels/cuda/*.cu)
CUDA_FORMATTED := $(CUDA_SOURCES) $(wildcard tests/cuda/emulator/*.cpp tests/cuda/emulator/*.h)
NEED_NVCC := command -v nvcc >/dev/null || { echo "nvcc is not on the PATH: install the CUDA toolkit"; exit 1; }

# An environment stays what it was installed as, until DEVICE on the command line says otherwise.
DEVICE := $(if $(wildcard .venv/.device-gpu),gpu,cpu)
ifeq ($(filter cpu gpu,$(DEVICE)),)
$(error DEVICE is "$(DEVICE)"; it must be cpu or gpu)
endif

# Paddle publishes its GPU wheels on its own index, one for each CUDA version. Without PADDLE_CUDA,
# the install takes one that fits the driver and the cards. .venv/.device-gpu holds its name.
PADDLE_CUDA ?=
PADDLE_INDEX ?= https://www.paddlepaddle.org.cn/packages/stable/$$(cat .venv/.device-gpu)/
PADDLE_GPU ?= paddlepaddle-gpu==3.3.1
CHOOSE_WHEEL = $(BIN)/python -I services/headway/engine/hardware/compatibility.py

.PHONY: test-cuda test-cuda-mesh cuda-mesh-wheels

test-cuda: .venv/.extra-test .venv/.extra-cuda-test
	@$(NEED_NVCC)
	$(BIN)/python -m tests.cuda --no-benchmark $(ARGS)

test-cuda-mesh: .venv/.extra-cuda-test
	$(BIN)/python -m tests.cuda.mesh $(ARGS)

# What `python3 -m tests.cuda.mesh` needs on a machine with no network.
cuda-mesh-wheels: .venv/pyvenv.cfg
	$(BIN)/python -m tests.cuda.mesh.wheels $(ARGS)

# Paddle's wheels own the same files, so the old one goes before the new one comes.
.venv/.device-cpu: .venv/pyvenv.cfg
	@$(BIN)/python -m pip uninstall --quiet --quiet --yes paddlepaddle-gpu
	@rm -f .venv/.device-gpu .venv/.installed
	@touch $@

.venv/.device-gpu: .venv/pyvenv.cfg
	@wheel=$$($(CHOOSE_WHEEL) "$(PADDLE_CUDA)") && \
	$(BIN)/python -m pip uninstall --quiet --quiet --yes paddlepaddle paddlepaddle-gpu && \
	rm -f .venv/.device-cpu .venv/.installed && \
	echo $$wheel > $@

ifneq ($(filter-out $(shell cat .venv/.device-gpu 2>/dev/null),$(PADDLE_CUDA)),)
.PHONY: .venv/.device-gpu # Another wheel is wanted.
endif

.venv/.installed: .venv/.device-$(DEVICE)

ifeq ($(DEVICE),gpu)
.venv/.installed: $(CUDA_SOURCES) kernels/cuda/module.cmake

# No extra can take a dependency away, so the others are installed by name. Only Paddle's own wheel
# comes from its index; the last command adds what that wheel needs from the usual one.
define INSTALL_PROJECT
@$(CHOOSE_WHEEL) "$$(cat .venv/.device-gpu)" >/dev/null
$(PIP) --no-deps --index-url $(PADDLE_INDEX) $(PADDLE_GPU)
$(PIP) --no-deps $(EDITABLE) . --config-settings cmake.define.HEADWAY_CUDA=ON
$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*(d for d in project["dependencies"] if not d.startswith("paddlepaddle")), sep="\n")' \
	> .venv/requirements.txt
$(PIP) --constraint constraints.txt --requirement .venv/requirements.txt $(PADDLE_GPU)
endef
else
INSTALL_PROJECT = $(PIP) --constraint constraints.txt $(EDITABLE) .
endif
