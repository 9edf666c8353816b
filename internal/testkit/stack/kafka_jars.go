package stack

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
)

// KafkaVersion is the release of Apache Kafka that StartKafka runs.
const KafkaVersion = "4.4.0"

const kafkaPOM = `<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>pgonce</groupId><artifactId>kafka</artifactId><version>1</version>
  <dependencies>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>` + KafkaVersion + `</version></dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
  </dependencies>
</project>
`

// FindApacheKafka says why StartKafka cannot run Apache Kafka on this machine,
// or returns nil. The first call on a machine downloads the jars.
func FindApacheKafka(ctx context.Context) error {
	_, _, err := findKafka(ctx, os.Stderr)
	return err
}

// findKafka returns the java program and Kafka's class path. Maven does the
// download, so the user's mirrors, proxies and credentials apply.
func findKafka(ctx context.Context, notices io.Writer) (java, classpath string, err error) {
	if java, err = findJava(ctx); err != nil {
		return "", "", err
	}
	dir, err := Cached(ctx, "kafka-"+KafkaVersion, func(dir string) error {
		mvn, err := exec.LookPath("mvn")
		if err != nil {
			return errors.New("mvn is not on PATH; install Maven, which downloads the jars")
		}
		_, _ = fmt.Fprintf(notices, "Downloading Apache Kafka %s (45 MB, once)\n", KafkaVersion)
		if err := os.WriteFile(filepath.Join(dir, "pom.xml"), []byte(kafkaPOM), 0o644); err != nil {
			return err
		}
		err = run(ctx, Command{Path: mvn, Dir: dir, Args: []string{
			"--batch-mode", "--quiet", "--strict-checksums",
			"org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies",
			"-DoutputDirectory=libs", "-DincludeScope=runtime",
		}})
		if err != nil {
			return fmt.Errorf("download the jars: %w", err)
		}
		return nil
	})
	if err != nil {
		return "", "", err
	}
	return java, filepath.Join(dir, "libs", "*"), nil
}

var javaVersion = regexp.MustCompile(`version "(\d+)`)

func findJava(ctx context.Context) (string, error) {
	candidates := []string{"java"}
	if home := os.Getenv("JAVA_HOME"); home != "" {
		candidates = []string{filepath.Join(home, "bin", "java"), "java"}
	}
	for _, java := range candidates {
		out, _ := exec.CommandContext(ctx, java, "-version").CombinedOutput()
		if match := javaVersion.FindSubmatch(out); match != nil {
			if major, _ := strconv.Atoi(string(match[1])); major >= 17 {
				return java, nil
			}
		}
	}
	return "", errors.New("neither JAVA_HOME nor PATH has Java 17 or later; install it")
}
