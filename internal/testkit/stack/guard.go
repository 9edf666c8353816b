package stack

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"sync"
	"syscall"
)

// guard runs a shell script if this process ends before it calls dismiss. The
// script gets args as $1, $2 and so on.
func guard(script string, args ...string) (dismiss func(), err error) {
	cmd := exec.Command("/bin/sh", append([]string{"-c", "read -r line || { " + script + "; }", "guard"}, args...)...)
	cmd.Dir = "/"
	// A session of its own keeps it clear of signals sent to the owner's group.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	pipe, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start a guard: %w", err)
	}
	return sync.OnceFunc(func() {
		_, _ = io.WriteString(pipe, "\n")
		_ = cmd.Wait()
	}), nil
}

// tempDir is a directory that goes when it is removed or this process ends.
type tempDir struct {
	path    string
	dismiss func()
}

// newTempDir makes a private directory for owner, or for this user if owner is nil.
func newTempDir(purpose string, owner *syscall.Credential) (*tempDir, error) {
	path, err := os.MkdirTemp("", "pgonce-"+purpose+"-")
	if err != nil {
		return nil, err
	}
	// The retries wait out a server that is still writing while its own guard stops it.
	dismiss, err := guard(`for try in 1 2 3 4 5; do sleep 1; rm -rf -- "$1" && break; done`, path)
	if err != nil {
		_ = os.Remove(path)
		return nil, err
	}
	dir := &tempDir{path: path, dismiss: dismiss}
	if err := giveTo(owner, path); err != nil {
		_ = dir.remove()
		return nil, err
	}
	return dir, nil
}

func (d *tempDir) remove() error {
	defer d.dismiss()
	return os.RemoveAll(d.path)
}

// unprivileged returns the user for servers that refuse to run as root, or nil
// if this user will do.
func unprivileged() (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return nil, fmt.Errorf("find a user other than root to run the server: %w", err)
	}
	// macOS numbers this user -2, so the values are parsed as signed.
	uid, err := strconv.ParseInt(nobody.Uid, 10, 64)
	if err != nil {
		return nil, err
	}
	gid, err := strconv.ParseInt(nobody.Gid, 10, 64)
	if err != nil {
		return nil, err
	}
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, nil
}

func giveTo(owner *syscall.Credential, path string) error {
	if owner == nil {
		return nil
	}
	return os.Chown(path, int(owner.Uid), int(owner.Gid))
}

func writeFileFor(owner *syscall.Credential, path, content string) error {
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		return err
	}
	return giveTo(owner, path)
}
