// Package debezium runs Debezium's PostgreSQL connector in a standalone Kafka
// Connect worker.
package debezium

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

// Version is the release of Debezium that Start runs.
const Version = "3.7.1.Final"

// The clients are named so that they match the worker, not Debezium's build.
const pom = `<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>pgonce</groupId><artifactId>debezium</artifactId><version>1</version>
  <dependencies>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>connect-runtime</artifactId><version>` + stack.KafkaVersion + `</version></dependency>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka-clients</artifactId><version>` + stack.KafkaVersion + `</version></dependency>
    <dependency><groupId>io.debezium</groupId><artifactId>debezium-connector-postgres</artifactId><version>` + Version + `</version></dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
  </dependencies>
</project>
`

// Worker is a Kafka Connect process. It outlives its connectors, so that they
// all run on code that the JVM has already compiled.
type Worker struct {
	url     string
	process *stack.Process
}

// Start starts a worker that keeps its files in dir. Maven finds the jars, and
// downloads them into its own cache the first time.
func Start(ctx context.Context, dir string, brokers []string) (*Worker, error) {
	classpath, err := resolve(ctx, dir)
	if err != nil {
		return nil, fmt.Errorf("get Debezium's jars, which needs Maven: %w", err)
	}
	w := &Worker{url: "http://" + stack.FreeAddr()}
	properties := strings.Join([]string{
		"bootstrap.servers=" + strings.Join(brokers, ","),
		"listeners=" + w.url,
		"key.converter=org.apache.kafka.connect.storage.StringConverter",
		"value.converter=io.debezium.converters.BinaryDataConverter",
		"offset.storage.file.filename=offsets",
		"plugin.discovery=service_load",
	}, "\n")
	if err := os.WriteFile(filepath.Join(dir, "worker.properties"), []byte(properties), 0o600); err != nil {
		return nil, err
	}
	w.process, err = stack.StartProcess(stack.Command{Path: Java(), Dir: dir, Args: []string{
		"-Xms2g", "-Xmx2g", "-XX:+UseParallelGC", "-XX:-UsePerfData", "-Djava.io.tmpdir=" + dir,
		"-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", classpath,
		"org.apache.kafka.connect.cli.ConnectStandalone", "worker.properties",
	}})
	if err != nil {
		return nil, err
	}
	err = w.process.WaitReady(ctx, func(ctx context.Context) error { return w.call(ctx, http.MethodGet, "/health", nil, nil) })
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func resolve(ctx context.Context, dir string) (classpath string, err error) {
	if err := os.WriteFile(filepath.Join(dir, "pom.xml"), []byte(pom), 0o600); err != nil {
		return "", err
	}
	mvn := exec.CommandContext(ctx, "mvn", "--batch-mode", "--quiet", "--strict-checksums",
		"org.apache.maven.plugins:maven-dependency-plugin:3.6.1:build-classpath", "-Dmdep.outputFile=classpath", "-DincludeScope=runtime")
	mvn.Dir = dir
	if out, err := mvn.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, out)
	}
	text, err := os.ReadFile(filepath.Join(dir, "classpath"))
	return string(text), err
}

// Java returns the program that runs the worker.
func Java() string {
	if program, err := exec.LookPath(filepath.Join(os.Getenv("JAVA_HOME"), "bin", "java")); err == nil && os.Getenv("JAVA_HOME") != "" {
		return program
	}
	return "java"
}

// Close kills the worker.
func (w *Worker) Close() { w.process.Kill() }

// Add creates a connector and returns when its task runs.
func (w *Worker) Add(ctx context.Context, name string, config map[string]string) error {
	if err := w.call(ctx, http.MethodPut, "/connectors/"+name+"/config", config, nil); err != nil {
		return err
	}
	var failure error
	err := w.process.WaitReady(ctx, func(ctx context.Context) error {
		var status struct {
			Tasks []struct{ State, Trace string }
		}
		if err := w.call(ctx, http.MethodGet, "/connectors/"+name+"/status", nil, &status); err != nil {
			return err
		}
		for _, task := range status.Tasks {
			if task.State == "FAILED" {
				failure = fmt.Errorf("connector %s failed: %s", name, task.Trace)
			}
			if task.State == "FAILED" || task.State == "RUNNING" {
				return nil
			}
		}
		return errors.New("the connector's task has not started")
	})
	return errors.Join(err, failure)
}

// Remove stops a connector.
func (w *Worker) Remove(ctx context.Context, name string) error {
	return w.call(ctx, http.MethodDelete, "/connectors/"+name, nil, nil)
}

func (w *Worker) call(ctx context.Context, method, path string, in, out any) error {
	var body bytes.Buffer
	if in != nil {
		if err := json.NewEncoder(&body).Encode(in); err != nil {
			return err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, w.url+path, &body)
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode >= http.StatusMultipleChoices {
		reason, _ := io.ReadAll(io.LimitReader(response.Body, 2000))
		return fmt.Errorf("%s %s: Kafka Connect answers %s: %s", method, path, response.Status, reason)
	}
	if out == nil {
		return nil
	}
	return json.NewDecoder(response.Body).Decode(out)
}
