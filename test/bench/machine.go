package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/test/bench/internal/debezium"
)

func describeHardware() (string, error) {
	memory, err := procBytes("/proc/meminfo", "MemTotal")
	if err != nil {
		return "", err
	}
	// Arm processors give no model name.
	model, err := procField("/proc/cpuinfo", "model name")
	if err != nil {
		model = "unnamed processor"
	}
	return fmt.Sprintf("%s, %d cores, %.0f GiB, %s/%s; servers and clients share the machine.",
		model, runtime.NumCPU(), memory/(1<<30), runtime.GOOS, runtime.GOARCH), nil
}

func describeVersions(ctx context.Context, postgres string) string {
	var versions []string
	if commit, err := exec.CommandContext(ctx, "git", "describe", "--always").Output(); err == nil {
		versions = append(versions, "pgonce "+strings.TrimSpace(string(commit)))
	}
	versions = append(versions, runtime.Version(), "PostgreSQL "+postgres, "Apache Kafka "+stack.KafkaVersion, "Debezium "+debezium.Version)
	if java, err := exec.CommandContext(ctx, debezium.Java(), "--version").Output(); err == nil {
		words := strings.Fields(string(java))
		versions = append(versions, strings.Join(words[:min(2, len(words))], " "))
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, module := range build.Deps {
			if name, ok := strings.CutPrefix(module.Path, "github.com/ThreeDotsLabs/"); ok {
				name, _, _ = strings.Cut(name, "/")
				versions = append(versions, name+" "+module.Version)
			}
		}
	}
	return strings.Join(versions, ", ") + "."
}

// peakResident returns the most memory that a process has held, in megabytes.
func peakResident(pid int) (float64, error) {
	bytes, err := procBytes(fmt.Sprintf("/proc/%d/status", pid), "VmHWM")
	return bytes / 1e6, err
}

// cpuTime returns what all threads of a process have used. It reads the clock
// that clock_getcpuclockid names, since /proc counts in steps of 10 ms.
func cpuTime(pid int) (time.Duration, error) {
	var used unix.Timespec
	if err := unix.ClockGettime(^int32(pid)<<3|2, &used); err != nil {
		return 0, fmt.Errorf("read the CPU time of process %d: %w", pid, err)
	}
	return time.Duration(used.Nano()), nil
}

func procBytes(path, name string) (float64, error) {
	value, err := procField(path, name)
	if err != nil {
		return 0, err
	}
	var kibibytes float64
	_, err = fmt.Sscanf(value, "%f kB", &kibibytes)
	return kibibytes * 1024, err
}

func procField(path, name string) (string, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(text)) {
		if label, value, ok := strings.Cut(line, ":"); ok && strings.TrimSpace(label) == name {
			return strings.TrimSpace(value), nil
		}
	}
	return "", fmt.Errorf("%s has no %s", path, name)
}
