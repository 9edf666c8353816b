# PKG narrows test and lint to packages of the root module. MODULES chooses other modules.
ifdef PKG
MODULES ?= .
endif
ifndef MODULES
everything = true
endif
PKG ?= ./...
MODULES ?= . $(patsubst %/go.mod,./%,$(sort $(wildcard */go.mod test/*/go.mod)))

# Runs a command in every module, and fails at the end if it failed in any.
each_module = status=0; for module in $(MODULES); do (cd $$module && $(1)) || status=1; done; exit $$status

# The modules for other brokers need their servers, and have targets of their own.
run_tests = go run ./internal/testkit/stack/cmd/runtests -modules '$(filter-out ./rabbitmq ./rocketmq,$(MODULES))' -packages '$(PKG)' -left '$(LEFT)'

sql_packages = ./migrations ./outbox ./relay ./inbox ./httponce ./machine ./saga ./admin ./internal/outboxstore ./internal/session ./internal/place

.PHONY: test test-all test-postgres lint demo sandbox record simulate chaos bench test-rabbitmq test-rocketmq bench-brokers

# Needs only Go. It ends by naming the tests that need more than this machine has.
test:
	@$(run_tests) -- $(ARGS)
ifdef everything
	@echo 'Also left to `make test-all`: the race detector, which needs a C compiler, and the modules rabbitmq and rocketmq, which need those brokers.'
endif

# Every test, with the race detector. After `make test LEFT=FILE`, the same LEFT runs only the rest.
RACE ?= -race
test-all:
ifdef everything
	@tools/test-programs
endif
	@status=0; $(run_tests) -all -- $(RACE) $(ARGS) || status=1; \
		$(if $(everything),$(MAKE) --no-print-directory --keep-going --jobs=2 test-rabbitmq test-rocketmq || status=1;) exit $$status

# The packages that hold SQL, on another major version of PostgreSQL, which micromamba installs once.
test-postgres:
	@bin=$$(tools/postgres '$(VERSION)') && TEST_DATABASE_URL= TEST_POSTGRES_BIN=$$bin \
		$(MAKE) --no-print-directory test PKG='$(if $(everything),$(sql_packages),$(PKG))'

lint:
	@$(call each_module,go vet $(PKG) && "$(CURDIR)/tools/golangci-lint" run --config "$(CURDIR)/.golangci.yml" $(PKG))

demo:
	go run ./examples/demo $(ARGS)

# A shell in which DATABASE_URL and KAFKA_BROKERS name throwaway servers.
sandbox:
	@go run ./internal/testkit/stack/cmd/withservers sh -c 'echo "DATABASE_URL and KAFKA_BROKERS are set. The servers and their data go when you exit this shell."; \
		DATABASE_URL=$$TEST_DATABASE_URL KAFKA_BROKERS=$$TEST_KAFKA_BROKERS exec "$${SHELL:-sh}"'

record:
	cd test/compatibility && go test -count=1 -run 'OnlyGrow|OpensWhole|SchemaFile' . -record

# Seeded interleavings of the cursor and of the inbox's scheduler, with no server. A failure names its seed.
SEEDS ?= 1000000
simulate:
	go test -count=1 -timeout=0 -run '^TestSimulation$$' ./internal/cursor ./inbox/internal/schedule -seeds $(SEEDS) $(ARGS)

chaos:
	go run ./test/chaos $(ARGS)

bench:
	cd test/bench && go run . $(ARGS)

test-rabbitmq:
	cd rabbitmq && go test $(RACE) -count=1 $(ARGS) ./...

# Without the race detector, which RocketMQ's Go client does not pass.
test-rocketmq:
	cd rocketmq && go test -count=1 $(ARGS) ./...

bench-brokers:
	@for dir in conformance rabbitmq rocketmq; do (cd $$dir && go test -run '^$$' -bench . -benchtime 10240x $(ARGS) .) || exit; done
