PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: setup run test test-slow lint benchmark sweep check-optimum check-gpu-wheel
.PHONY: check-cuda-placement check-old-runtimes check-web benchmark-gpu
.PHONY: check-install check-lower-bounds benchmark-predict

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	# torchrec's own requirements would pull the GPU build of fbgemm over the CPU one.
	$(BIN)/pip install --quiet --constraint constraints.txt \
		fbgemm-gpu-cpu tensordict torchmetrics pyre-extensions \
		&& $(BIN)/pip install --quiet --constraint constraints.txt --no-deps torchrec \
		|| echo 'torchrec has no build for this platform; its zoo entries will be skipped.'
	touch $@

run: setup
	$(BIN)/pipeline run recipes/vit-base.json $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	# The models are tiny, so a process for each core is faster than threads.
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: setup
	$(BIN)/pytest -m slow

# The built wheel alone, in a new environment: the dev extra would hide a missing requirement.
# Then the runtime alone, in another, on the packages that the first has made.
CONSTRAINTS ?= constraints.txt

check-install:
	rm -rf .venv-install .venv-runtime build runtime/build
	$(PYTHON) -m venv .venv-install
	.venv-install/bin/pip wheel --quiet --no-deps --wheel-dir .venv-install .
	.venv-install/bin/pip install --quiet --no-compile --constraint $(CONSTRAINTS) .venv-install/*.whl
	LC_ALL=C PYTHONCOERCECLOCALE=0 PYTHONUTF8=0 PYTHONWARNDEFAULTENCODING=1 KEEP=.venv-install/cases \
		PYTHONWARNINGS=ignore::EncodingWarning .venv-install/bin/python -P tests/check_install.py
	$(PYTHON) -m venv .venv-runtime
	.venv-runtime/bin/pip install --quiet --constraint $(CONSTRAINTS) './runtime[cpu]'
	.venv-runtime/bin/python -P tests/check_runtime.py .venv-install/cases
	rm -rf .venv-install .venv-runtime build runtime/build

# The same, with the oldest series of each requirement that pyproject.toml allows.
check-lower-bounds:
	sed -n 's/^    "\([^>]*\)>=\([0-9.]*\).*/\1==\2.*/p' pyproject.toml > .venv-lower-bounds.txt
	$(MAKE) check-install CONSTRAINTS=.venv-lower-bounds.txt
	rm .venv-lower-bounds.txt

# The peers pin libraries of their own, so they get an environment that only borrows from ours.
.venv-peers/.installed: .venv/.installed benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	$(BIN)/python -c 'import site; print(site.getsitepackages()[0])' \
		> "$$(.venv-peers/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	.venv-peers/bin/pip install --quiet --constraint constraints.txt -r benchmarks/requirements.txt
	touch $@

# optimum-onnx pins an older transformers, so it too gets an environment that borrows from ours.
.venv-optimum/.installed: .venv/.installed Makefile
	$(PYTHON) -m venv .venv-optimum
	$(BIN)/python -c 'import site; print(site.getsitepackages()[0])' \
		> "$$(.venv-optimum/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	.venv-optimum/bin/pip install --quiet --no-warn-conflicts \
		optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.57.6 sentence-transformers==5.7.0 \
		onnxruntime-genai==0.18.0 datasets==4.4.1
	touch $@

check-optimum: .venv-optimum/.installed
	OPTIMUM_PYTHON="$(CURDIR)/.venv-optimum/bin/python" \
		$(BIN)/pytest tests/check_optimum.py tests/check_generation.py

# The wheel without CUDA's libraries, and the headers that their stubs are compiled against.
.venv-gpu-wheel/.installed: .venv/.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv-gpu-wheel \
		"onnxruntime-gpu==$$(sed -n 's/^onnxruntime==//p' constraints.txt)"
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv-gpu-wheel/headers \
		'nvidia-cuda-runtime==13.*' 'nvidia-cuda-crt==13.*'
	touch $@

check-gpu-wheel: .venv-gpu-wheel/.installed
	GPU_WHEEL="$(CURDIR)/.venv-gpu-wheel" $(BIN)/pytest tests/targets/test_providers.py -k wheel

check-cuda-placement: .venv-gpu-wheel/.installed
	GPU_WHEEL="$(CURDIR)/.venv-gpu-wheel" $(BIN)/pytest tests/check_cuda_placement.py

# The oldest of them cannot import NumPy 2.
.venv-old-runtimes/.installed: | setup
	$(BIN)/pip install --quiet --upgrade --target .venv-old-runtimes/numpy numpy==1.26.4
	for release in 1.18.1 1.19.2 1.20.1 1.21.1 1.22.1 1.23.2 1.24.4; do \
		$(BIN)/pip install --quiet --no-deps --upgrade --target .venv-old-runtimes/$$release \
			onnxruntime==$$release || exit; \
	done
	touch $@

check-old-runtimes: .venv-old-runtimes/.installed
	OLD_RUNTIMES="$(CURDIR)/.venv-old-runtimes" $(BIN)/pytest tests/check_old_runtimes.py

# It brings the onnxruntime-web that it was built with.
.venv-web/.installed:
	npm install --silent --ignore-scripts --prefix .venv-web @huggingface/transformers@4.3.2
	touch $@

check-web: .venv-web/.installed .venv-optimum/.installed
	NODE_MODULES="$(CURDIR)/.venv-web/node_modules" HUB="$${HF_ENDPOINT:-https://huggingface.co}" \
		OPTIMUM_PYTHON="$(CURDIR)/.venv-optimum/bin/python" $(BIN)/pytest tests/check_web.py

# The GPU builds hide the CPU's. ONNX Runtime looks for NVIDIA's libraries only beside itself.
SITE := -c 'import site; print(site.getsitepackages()[0])'

.venv-gpu/.installed: .venv/.installed benchmarks/requirements.txt
	$(PYTHON) -m venv --clear .venv-gpu
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" \
		> "$$(.venv-gpu/bin/python $(SITE))/project.pth"
	.venv-gpu/bin/pip install --quiet --constraint constraints.txt \
		"onnxruntime-gpu[cuda,cudnn]==$$(sed -n 's/^onnxruntime==//p' constraints.txt)" \
		"onnxruntime-genai-cuda==$$(sed -n 's/^onnxruntime-genai==//p' benchmarks/requirements.txt)"
	cd "$$(.venv-gpu/bin/python $(SITE))" \
		&& { test -e nvidia || ln -s "$$("$(CURDIR)/$(BIN)/python" $(SITE))/nvidia"; }
	touch $@

benchmark-gpu: .venv-gpu/.installed
	.venv-gpu/bin/python -m benchmarks.gpu $(if $(DATA),--data "$(DATA)") $(ARGS)
	.venv-gpu/bin/python -m pytest --quiet tests/targets/test_providers.py -k on_a_gpu

sweep: setup
	$(BIN)/python -m benchmarks.sweep $(ARGS)

CASE ?= vit-base

benchmark: .venv-peers/.installed
	$(BIN)/python -m benchmarks $(CASE) --data "$(DATA)" $(ARGS)

benchmark-predict: .venv-peers/.installed
	.venv-peers/bin/python -m benchmarks.predict --texts "$(TEXTS)" --images "$(IMAGES)" $(ARGS)
