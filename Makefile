PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# A process for each core, with one thread each.
PARALLEL := --numprocesses=logical --maxprocesses=8 --dist=loadgroup
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL)
# What test-latest installs, and what it runs. The kernels' tests need neither library.
LATEST ?= transformers diffusers comfy-kitchen
LATEST_TESTS ?= --ignore=tests/kernels
QUICK := -m 'not slow and not extended' --durations=15
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# The tests start hundreds of processes, and each would compile the same sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-extended test-latest test-longer test-manual test-slow test-timm lint

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# A second environment, which takes from .venv every package that is not installed into it.
.venv-latest/.installed: $(INSTALLED)
	$(PYTHON) -m venv --clear $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" > "$$($(@D)/bin/python $(SITE_PACKAGES))/base.pth"
	# NVRTC is looked for only in an environment's own folder.
	ln -s "$$($(BIN)/python $(SITE_PACKAGES))/nvidia" "$$($(@D)/bin/python $(SITE_PACKAGES))"
	$(@D)/bin/pip install --quiet --no-deps --editable .
	touch $@

# timm needs torchvision, which imports only beside the build of torch that it was made for. Beside any other it
# breaks transformers too, so the two are installed as a pair, in an environment that shares nothing with .venv.
.venv-timm/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-timm
	grep -v '^torch==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --no-compile --constraint $(@D)/constraints.txt --editable . \
		hypothesis pytest pytest-timeout pytest-xdist timm==1.0.32 torch==2.14.1 torchvision==0.29.1
	touch $@

demo: $(INSTALLED)
	$(BIN)/qplug run --model vit-base --backends dense,int4:method=nearest

test: $(INSTALLED)
	$(PYTEST) $(QUICK)

test-extended: $(INSTALLED)
	$(PYTEST) -m extended --durations=15

test-latest: .venv-latest/.installed
	$(<D)/bin/pip install --quiet --upgrade $(LATEST)
	$(<D)/bin/pip list | grep -E '^(transformers|diffusers) '
	OMP_NUM_THREADS=1 $(<D)/bin/python -m pytest $(PARALLEL) $(QUICK) $(LATEST_TESTS)

# Without the import, a broken timm would only make its test skip.
test-timm: .venv-timm/.installed
	$(<D)/bin/python -c 'import timm'
	$(<D)/bin/pytest tests/plugins/models/test_pretrained.py -k timm

# The quicker part of test-slow.
test-manual: $(INSTALLED)
	$(PYTEST) -m manual tests/test_manual.py

# test-extended and test-manual in one run, where the short tests fill the time beside the long ones.
test-longer: $(INSTALLED)
	$(PYTEST) -m 'extended or manual' --durations=15

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow --timeout=1800

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
