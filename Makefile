PYTHON ?= python3
VENV ?= .venv
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := $(VENV)/$(SCRIPTS)
TORCH ?= torch==2.13.0
# Few of PyTorch's modules are ever imported, so Python compiles them on demand.
PIP := $(BIN)/python -m pip install --quiet --no-compile
# torchvision needs its own release of PyTorch, so it gets an environment of its own.
MODELS ?= build/models-venv
LOWEST := build/lowest/$(SCRIPTS)
# cuda-pathfinder loads cuBLAS before cuDNN, which depends on it.
CUDNN := nvidia-cudnn-cu13==9.29.0.40 nvidia-cublas==13.11.0.59
NVIDIA := $(CURDIR)/build/cudnn/nvidia
# The tests start some hundred processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: ci-install demo lint test demo-torch demo-fuse test-sweep test-models test-wheel test-lowest test-cudnn test-huge test-card test-gpu bench

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py
	$(BIN)/bnorm compare 32x64x56x56

demo-torch: $(VENV)/.dev
	@$(BIN)/bnorm warm > /dev/null
	BNORM_ENABLE=0 $(BIN)/python examples/train.py
	BNORM_ENABLE=1 $(BIN)/python -c "import runpy; runpy.run_path('examples/train.py'); \
		import bnorm.torch; print(bnorm.torch.report())"

demo-fuse: $(VENV)/.dev
	$(BIN)/python examples/fine_tune.py

ci-install: $(VENV)/.dev build/cudnn/nvidia/cu13

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4

test-sweep: $(VENV)/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 -m 'sweep and not gpu'

test-models: $(VENV)/.dev $(MODELS)/.ready
	$(BIN)/pytest -m pretrained
	$(MODELS)/bin/python tests/torch/architectures.py
	$(MODELS)/bin/pytest --noconftest -s tests/torch/sick_models.py tests/torch/with_libraries.py

test-wheel: $(VENV)/.dev
	$(BIN)/pytest -m wheel tests/project/test_wheel.py

test-lowest:
	$(PYTHON) -m venv --clear build/lowest
	$(PYTHON) tests/lowest.py > build/lowest/pins.txt
	$(LOWEST)/python -m pip install --quiet --constraint build/lowest/pins.txt \
		--editable '.[checkpoints,onednn,onnx,sparse,torch]' pytest
	$(LOWEST)/pytest --noconftest tests/project/test_each_dependency.py

test-cudnn: $(VENV)/.dev build/cudnn/nvidia/cu13
	CUDNN_PATH=$(NVIDIA)/cudnn CUDA_HOME=$(NVIDIA)/cu13 $(BIN)/pytest -m cudnn tests/backend/test_cudnn_wheel.py

test-huge: $(VENV)/.dev
	$(BIN)/pytest -m huge

# The environment of the models has a CUDA build of PyTorch. The card cannot compute for cuDNN.
test-card: $(MODELS)/.ready
	$(MODELS)/bin/python tests/card/run.py -n auto --maxprocesses 4 -k 'not cudnn' \
		tests/backend/contract tests/backend/test_triton.py \
		tests/torch/test_gpu.py tests/torch/test_left_to_pytorch.py

# With the Python that has a CUDA build of PyTorch. It installs nothing.
test-gpu:
	$(PYTHON) benchmarks/gpu.py

bench: $(VENV)/.dev $(MODELS)/.ready
	$(BIN)/python benchmarks/allocators.py
	$(BIN)/python benchmarks/operator_speed.py
	$(BIN)/python benchmarks/threads.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/safety.py
	$(BIN)/python benchmarks/activations.py
	$(BIN)/python benchmarks/variations.py
	$(BIN)/python benchmarks/gpu_host.py
	$(MODELS)/bin/python benchmarks/small_work.py
	$(MODELS)/bin/python benchmarks/in_models.py
	$(MODELS)/bin/python benchmarks/models.py
	$(MODELS)/bin/python benchmarks/first_step.py
	$(BIN)/python benchmarks/chart.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[demo,onednn]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[test]' '$(TORCH)'
	touch $(VENV)/.demo $@

$(MODELS)/.ready: pyproject.toml
	$(PYTHON) -m venv $(MODELS)
	$(MODELS)/bin/python -m pip install --quiet --editable . \
		torch==2.14.1 torchvision==0.29.1 timm transformers accelerate \
		hypothesis lightning onnx onnxscript pytest pytest-xdist scikit-image scikit-learn ultralytics
	touch $@

# These take 1.4 GB, and are kept apart so that the other tests run without them.
build/cudnn/nvidia/cu13: | $(BIN)/python
	$(PIP) --no-deps --upgrade --target build/cudnn $(CUDNN)
