# Every target sets up .venv by itself, with the Python version in .python-version.
# PYTHON is any Python 3: it only installs uv, which finds or downloads that version.
# CUDA=0 installs torch's CPU build from download.pytorch.org, without NVIDIA's 3 GB of libraries.
PYTHON ?= python3
CUDA ?= 1
VENV ?= .venv
BIN := $(VENV)/bin
UV_VENV := .venv-uv
UV := $(UV_VENV)/bin/uv
UV_VERSION := 0.14.1

ifeq ($(CUDA),0)
SELECT_REQUIREMENTS := grep -Ev '^(nvidia|cuda)-'
TORCH_OPTIONS := --torch-backend=cpu
else
SELECT_REQUIREMENTS := cat
endif

.PHONY: demo test gpu-check lint venv lock

# DATA is a bag or a KITTI raw drive; without it, a street is generated.
# Both are taken as they were typed, or make would expand a $ in a path.
override DATA := $(value DATA)
override OUT := $(value OUT)
export DATA OUT
demo: venv
	$(BIN)/depth-completion demo $(if $(value DATA),"$$DATA") $(if $(value OUT),--out "$$OUT")

# The tests start many interpreters, and each would compile torch's sources again without bytecode files.
test: lint
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadgroup

gpu-check: venv
	$(BIN)/python -m scripts.gpu_check $(if $(value OUT),--out "$$OUT")

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

venv: $(VENV)/.ready

$(UV):
	$(PYTHON) -m venv $(UV_VENV)
	touch $(UV_VENV)/COLCON_IGNORE
	$(UV_VENV)/bin/python -m pip install --quiet uv==$(UV_VERSION)

$(VENV)/.ready: .python-version requirements/lock.txt setup.py scripts/build_tf2_msgs.py | $(UV)
	@test "$$(uname -sm)" = "Linux x86_64" || \
	  { echo "The ROS wheels need x86-64 Linux. On other platforms, follow docs/install.md." >&2; exit 1; }
	$(UV) venv --quiet --clear --python "$$(cat .python-version)" $(VENV)
	touch $(VENV)/COLCON_IGNORE
	@echo "Installing torch and ROS 2 into $(VENV): up to 6 GB, once."
	$(SELECT_REQUIREMENTS) requirements/lock.txt | \
	  $(UV) pip install --quiet --python $(VENV) --no-deps $(TORCH_OPTIONS) --requirement -
	$(BIN)/python scripts/build_tf2_msgs.py
	$(UV) pip install --quiet --python $(VENV) --no-deps --no-build-isolation --editable .
	touch $@

# Locks the latest release of every library. Run it after a change to setup.py or requirements/*.in.
lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --python-version "$$(cat .python-version)" \
	  --python-platform x86_64-manylinux_2_36 --no-header --no-annotate --all-extras \
	  setup.py requirements/dev.in requirements/ros.in --override requirements/overrides.in \
	  --output-file requirements/lock.txt
