# A front door to scripts/ and bench/, which read their options from the environment.

PG_CONFIG ?= pg_config
export PG_CONFIG

.PHONY: all install uninstall deb demo setup test test-all torture test-upstream test-install \
	test-misuses test-planted test-rules test-nights test-update test-upgrade lint bench clean help
.NOTPARALLEL:

##Installing: PG_CONFIG=path names the server
all: ## Build a release
	@scripts/package build
install: ## Install it [DESTDIR=dir]; after `make` it needs no Rust
	@scripts/package install
uninstall: ## Remove it [DESTDIR=dir]
	@scripts/package uninstall
deb: ## Build a Debian package in dist/
	@scripts/deb

##Trying and testing: PG=15|16|17|18|15-assert|18-assert names a private server, set up on first use
demo: ## Vacuum and shrink tables, and watch the launcher, in a throwaway cluster
	@scripts/demo
setup: ## Only install what is missing, so that plain `cargo pgrx test` works
	@scripts/setup "$${PG:-15}"
test: ## Run the tests [TEST=filter] [PROFILE=release]
	@scripts/test
test-all: ## Run them on all six servers [TEST=filter]
	@scripts/test 15 16 17 18 15-assert 18-assert
torture: ## Vacuum under writers, crashes and power losses, on 15-assert or PG [DURATION=seconds] [SEED=n]
	@scripts/torture
test-misuses: ## Show that code which would break an invariant does not build
	@scripts/test-misuses
test-planted: ## Plant each known bug, and show that a test catches it [BUG=name]
	@scripts/test-planted
test-rules: ## Test the Prometheus alerts with promtool
	@scripts/test-rules
test-nights: ## Compare many nights of maintain with VACUUM, on 15 and 18 [NIGHTS=30] [SEEDS=5]
	@scripts/test-nights
test-upstream: ## Run PostgreSQL's own suites with VACUUM intercepted, on 15-assert or 18-assert
	@scripts/test-upstream
test-install: ## Install and remove the Debian package (uses sudo), and install from a clone
	@scripts/test-install
test-update: ## Build each release, use it, and update it to this version
	@scripts/test-update
test-upgrade: ## Take a cluster and its history from 15 to 18 with pg_upgrade
	@scripts/test-upgrade
lint: ## Run rustfmt, shellcheck, the check of imports, and clippy for every version or for PG
	@scripts/lint
bench: ## Race core VACUUM [ONLY=name,...]; `bench/run --help` lists the options
	@bench/run

##Other
clean: ## Remove target/ and dist/
	rm -rf target dist
help: ## Show this list
	@awk -F ':.*## ' '/^##/ { print "\n" substr($$0, 3) } \
		/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile
