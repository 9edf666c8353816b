package dashboard_test

import (
	"bufio"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

var screenshots = flag.String("screenshots", "", "save the pages that Chromium shows in this directory")

// browser is one tab of a headless Chromium. It speaks the DevTools protocol
// over two pipes, which needs no port and keeps a driver out of go.mod.
type browser struct {
	t       *testing.T
	in, out *os.File
	reader  *bufio.Reader
	session string
	calls   int
	// complaints are uncaught exceptions and violations of the content security policy.
	complaints []string
}

type object = map[string]any

// The widths of screens.
const desktop, phone = 1280, 390

func openBrowser(t *testing.T) *browser {
	t.Helper()
	path := testenv.Program(t, "chromium", "google-chrome", "chromium-browser")
	profile, err := os.MkdirTemp("", "pgonce-chromium")
	require.NoError(t, err)
	args := []string{"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--user-data-dir=" + profile, "--remote-debugging-pipe", "about:blank"}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox")
	}
	commands, in, err := os.Pipe()
	require.NoError(t, err)
	out, answers, err := os.Pipe()
	require.NoError(t, err)
	cmd := exec.Command(path, args...)
	_, logs := testenv.Logger(t)
	cmd.Stderr, cmd.WaitDelay = logs, time.Second
	cmd.Env = append(os.Environ(), "TMPDIR="+profile, "XDG_CONFIG_HOME="+profile, "XDG_CACHE_HOME="+profile)
	cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{commands, answers}, &syscall.SysProcAttr{Setpgid: true}
	require.NoError(t, cmd.Start())
	_, _ = commands.Close(), answers.Close()
	t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		_, _, _ = cmd.Wait(), in.Close(), out.Close()
		testenv.Eventually(t, "the profile to go", func() bool { return os.RemoveAll(profile) == nil })
	})

	b := &browser{t: t, in: in, out: out, reader: bufio.NewReader(out)}
	var ids struct{ TargetID, SessionID string }
	b.must("Target.createTarget", object{"url": "about:blank"}, &ids)
	b.must("Target.attachToTarget", object{"targetId": ids.TargetID, "flatten": true}, &ids)
	b.session = ids.SessionID
	b.must("Runtime.enable", nil, nil)
	b.must("Log.enable", nil, nil)
	return b
}

// run is a subtest in the same tab, at a desktop's size. Starting a browser costs more than any of them.
func (b *browser) run(name string, test func(*testing.T)) {
	parent := b.t
	defer func() { b.t = parent }()
	parent.Run(name, func(t *testing.T) {
		b.t, b.complaints = t, nil
		b.resize(desktop, 900)
		b.prefer("light")
		test(t)
		require.Empty(t, b.complaints)
	})
}

func (b *browser) call(method string, params object, result any) error {
	b.t.Helper()
	b.calls++
	request, err := json.Marshal(struct {
		ID      int    `json:"id"`
		Method  string `json:"method"`
		Params  object `json:"params,omitempty"`
		Session string `json:"sessionId,omitempty"`
	}{b.calls, method, params, b.session})
	require.NoError(b.t, err)
	_, err = b.in.Write(append(request, 0))
	require.NoError(b.t, err)
	require.NoError(b.t, b.out.SetReadDeadline(time.Now().Add(2*testenv.Patience)))
	for {
		frame, err := b.reader.ReadBytes(0)
		require.NoError(b.t, err, method)
		var reply struct {
			ID                    int
			Method                string
			Params, Result, Error json.RawMessage
		}
		require.NoError(b.t, json.Unmarshal(frame[:len(frame)-1], &reply))
		switch {
		case reply.Method == "Runtime.exceptionThrown",
			reply.Method == "Log.entryAdded" && strings.Contains(string(reply.Params), "Content Security Policy"):
			b.complaints = append(b.complaints, string(reply.Params))
		case reply.ID != b.calls:
		case reply.Error != nil:
			return fmt.Errorf("%s: %s", method, reply.Error)
		case result == nil:
			return nil
		default:
			return json.Unmarshal(reply.Result, result)
		}
	}
}

func (b *browser) must(method string, params object, result any) {
	b.t.Helper()
	require.NoError(b.t, b.call(method, params, result))
}

func (b *browser) visit(url string) { b.t.Helper(); b.must("Page.navigate", object{"url": url}, nil) }

func (b *browser) resize(width, height int) {
	b.must("Emulation.setDeviceMetricsOverride", object{"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width == phone}, nil)
}

func (b *browser) prefer(scheme string) {
	b.must("Emulation.setEmulatedMedia", object{"features": []object{{"name": "prefers-color-scheme", "value": scheme}}}, nil)
}

// eval returns the value of a script, or nil if it throws or the page is changing.
func (b *browser) eval(script string) any {
	b.t.Helper()
	var answer struct{ Result struct{ Value any } }
	_ = b.call("Runtime.evaluate", object{"expression": script, "returnByValue": true}, &answer)
	return answer.Result.Value
}

// await waits until an expression is true of the element, e, that selector finds.
func (b *browser) await(selector, expression string) {
	b.t.Helper()
	script := fmt.Sprintf(`(e => document.readyState === "complete" && e !== null && !!(%s))(document.querySelector(%q))`, expression, selector)
	testenv.Eventually(b.t, selector+": "+expression, func() bool { return b.eval(script) == true })
}

func (b *browser) see(selector, text string) {
	b.t.Helper()
	b.await(selector, fmt.Sprintf("e.checkVisibility() && e.textContent.includes(%q)", text))
}

func (b *browser) click(selector string) { b.t.Helper(); b.await(selector, "e.click(), true") }

func (b *browser) fill(selector, text string) {
	b.t.Helper()
	b.await(selector, "e.focus(), e.select(), true")
	b.must("Input.insertText", object{"text": text}, nil)
}

// inspect checks that nothing on the page is off to the side of a desktop's screen or
// a phone's, and that no markup from a message has run. With -screenshots it saves both.
func (b *browser) inspect(name string) {
	b.t.Helper()
	for _, width := range []int{phone, desktop} {
		b.resize(width, 900)
		b.await("html", fmt.Sprint("e.clientWidth > ", width-20, " && e.clientWidth <= ", width))
		require.Empty(b.t, b.eval(`[...document.querySelectorAll("html, body *:not(input, svg *, #whose)")]
			.filter(e => e.checkVisibility() && (e.getBoundingClientRect().right > document.documentElement.clientWidth + 1 || e.scrollWidth > e.clientWidth + 1 && e.clientWidth > 0))
			.map(e => e.outerHTML.slice(0, 100)).join("\n")`), "%s at %d px", name, width)
		require.Empty(b.t, b.eval(`[...document.querySelectorAll("nav a")].filter(e => e.offsetHeight > 2 * parseFloat(getComputedStyle(e).lineHeight))
			.map(e => e.textContent).join()`), "links that break in two: %s at %d px", name, width)
		if *screenshots != "" {
			height := min(b.eval("document.documentElement.scrollHeight").(float64), 2000)
			var image struct{ Data []byte }
			b.must("Page.captureScreenshot", object{"captureBeyondViewport": true, "clip": object{"x": 0, "y": 0, "width": width, "height": height, "scale": 1}}, &image)
			require.NoError(b.t, os.WriteFile(filepath.Join(*screenshots, fmt.Sprintf("%s-%d.png", name, width)), image.Data, 0o600))
		}
	}
	require.Equal(b.t, "undefined", b.eval(`typeof window.injected`))
}
