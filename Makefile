# .venv is created with PYTHON if that is set, and otherwise with the version in .python-version.
VENV_PYTHON := $(PYTHON)
PYTHON ?= python3
BIN := .venv/bin

.PHONY: export test test-slow test-install lint bench gpu-check create-venv require-wheels

# CUDA=12 or CUDA=13 overrides the driver's version, and an empty CUDA= skips TensorRT.
export: .venv/.export
	@scripts/environment.sh install-tensorrt
ifeq ($(CHECKPOINT)$(BUNDLE),)
	$(BIN)/tallyrt export geco-tiny --out bundles/geco --sample bundles
	$(BIN)/tallyrt export gaunet-resnet50 --out bundles/gaunet --sample bundles
else
	$(BIN)/tallyrt export "$(or $(CHECKPOINT),geco-tiny)" $(if $(BUNDLE),--out "$(BUNDLE)") --sample bundles
endif
	@scripts/environment.sh build-engines $(if $(BUNDLE),"$(BUNDLE)",bundles/geco bundles/gaunet)

test: .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: .venv/.test
	$(BIN)/pytest -m slow

test-install: .venv/.test
	$(BIN)/pytest -m install

MODELS ?= geco-tiny gaunet-resnet50 geco-h
bench: .venv/.bench
	$(foreach model,$(MODELS),$(BIN)/tallyrt export $(model) --out bundles/bench/$(model) \
		$(if $(filter geco-b geco-l geco-h,$(model)),--untrained --precision $(or $(PRECISION),int8)) &&) true
	$(BIN)/python -m benchmarks.suite $(addprefix bundles/bench/,$(MODELS)) $(OPTIONS)

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing: it runs on the torch that the machine already has.
gpu-check:
	PYTHONPATH=runtime:training:export $(PYTHON) -m tallyrt_export.gpu_check "$(or $(OUT),.)/gpu-check.json" $(PARTS) \
		$(if $(BACKENDS),--backends $(BACKENDS))

create-venv:
	@scripts/environment.sh create "$(VENV_PYTHON)"

require-wheels: create-venv
	@scripts/environment.sh require-wheels

.venv/.test .venv/.bench: | require-wheels

.venv/.%: pyproject.toml constraints.txt | create-venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	@touch $@
