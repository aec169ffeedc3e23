# Each target first installs whatever it needs and does not find.

export PATH := $(or $(CARGO_HOME),$(HOME)/.cargo)/bin:$(PATH)
TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
PORTABLE := $(TARGET)/portable/release
export TEST_PRODUCT_DIR := $(PORTABLE)
export TEST_PORTABLE_DIR := $(PORTABLE)
export TEST_COUNTING_LIBRARY := $(TARGET)/debug/libsidewire.so
# The same packages and features every time, so that nothing is compiled twice.
EVERYTHING := --locked --workspace --all-features

# Tests and benchmarks run as root. The compiler never needs to.
ifneq ($(shell id -u),0)
AS_ROOT := --config 'target."cfg(all())".runner = ["sudo", "--preserve-env"]'
endif

.PHONY: build demo portable deb tarball setup test-build test bench test-hardware lint
.NOTPARALLEL:

build:
	@tools/setup build
	cargo build --locked --release

demo: build
	"$(TARGET)/release/sidewire" demo

# The same pair for any host with glibc 2.28 or later. It is what is packed, and what is tested.
portable:
	@tools/setup build
	@tools/setup glibc
	tools/portable-cargo build --locked --release

deb: portable
	@tools/setup deb
	tools/debian/build "$(PORTABLE)" "$(TARGET)/debian"

tarball: portable
	tools/tarball/build "$(PORTABLE)" "$(TARGET)/tarball"

setup:
	@tools/setup test

test-build: portable
	cargo build $(EVERYTHING) --all-targets

test: setup test-build
	cargo test $(EVERYTHING) --no-fail-fast $(AS_ROOT)
	tests/rxe/run

bench: test-build
	@tools/setup bench
	cargo build --locked --release --package sidewire-bench
	cargo run --locked --release --package sidewire-bench $(AS_ROOT) -- $(BENCH_FLAGS)

# NEAR and FAR are two idle ports of this machine, joined by a cable.
DRIVER := verbs
test-hardware: export TEST_PORTS = $(NEAR),$(FAR)
test-hardware: export TEST_DRIVERS = $(DRIVER)
test-hardware:
	$(if $(and $(NEAR),$(FAR)),,$(error name two cabled ports, as in: make $@ NEAR=ens1f0 FAR=ens1f1))
	$(MAKE) setup test-build
	cargo test $(EVERYTHING) --test contract $(AS_ROOT) -- \
		--include-ignored --test-threads 1 --skip a_removed_device $(DRIVER)::
	cargo test $(EVERYTHING) --test end_to_end $(AS_ROOT)
	$(MAKE) bench

lint:
	@tools/setup lint
	cargo fmt --all --check
	git grep -lzE '^#!.*[/ ](ba)?sh$$' -- ':!*.rs' ':!*.md' | xargs -0 shellcheck
	"$(TARGET)/runtimes/ruff/bin/ruff" check --no-cache
	cargo clippy $(EVERYTHING) --all-targets -- -D warnings
