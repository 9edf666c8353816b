package kafka

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
)

// TLS encrypts connections if any of its fields is set. The files are PEM, and
// are read again for each connection, so they can be replaced at any time.
type TLS struct {
	// Enabled alone verifies brokers against the system's authorities.
	Enabled bool
	// CAFile holds the authorities to trust instead.
	CAFile string
	// CertFile and KeyFile are the client's certificate and unencrypted key, for mutual TLS.
	CertFile, KeyFile string
	// ServerName is the name to expect in a broker's certificate. The default is its host.
	ServerName string
	// Config is a base for the fields above, for material that is not in files.
	Config *tls.Config `json:"-"`
}

// load returns nil if TLS is off.
func (t TLS) load() (*tls.Config, error) {
	if t == (TLS{}) {
		return nil, nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if t.Config != nil {
		config = t.Config.Clone()
	}
	if t.ServerName != "" {
		config.ServerName = t.ServerName
	}
	if t.CAFile != "" {
		authorities, err := readFile("Config.TLS.CAFile", t.CAFile)
		if err != nil {
			return nil, err
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(authorities) {
			return nil, errors.New("Config.TLS.CAFile holds no certificate: give a PEM file")
		}
	}
	if (t.CertFile == "") != (t.KeyFile == "") {
		return nil, errors.New("Config.TLS.CertFile and Config.TLS.KeyFile go together: set both or neither")
	}
	if t.CertFile != "" {
		certificate, certErr := readFile("Config.TLS.CertFile", t.CertFile)
		key, keyErr := readFile("Config.TLS.KeyFile", t.KeyFile)
		if certErr != nil {
			return nil, certErr
		} else if keyErr != nil {
			return nil, keyErr
		}
		pair, err := tls.X509KeyPair(certificate, key)
		if err != nil {
			return nil, fmt.Errorf("Config.TLS.CertFile and Config.TLS.KeyFile must be a PEM certificate and its unencrypted key: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}

// readFile leaves the path out of its errors, in case it is the secret itself.
func readFile(field, path string) ([]byte, error) {
	const limit = 4 << 20
	var content []byte
	file, err := os.Open(path)
	if err == nil {
		defer func() { _ = file.Close() }()
		content, err = io.ReadAll(io.LimitReader(file, limit+1))
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	} else if len(content) > limit {
		err = errors.New("it is over 4 MiB")
	}
	if err != nil {
		return nil, fmt.Errorf("%s must be the path of a readable file: %w", field, err)
	}
	return content, nil
}

// dialer opens connections to brokers, and closes them when life ends.
type dialer struct {
	life context.Context
	tls  TLS
}

func (d *dialer) Dial(network, addr string) (net.Conn, error) {
	config, err := d.tls.load()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrAccessDenied, err)
	}
	ctx, cancel := context.WithTimeout(d.life, networkTimeout)
	defer cancel()
	raw, err := new(net.Dialer).DialContext(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	conn := &mortalConn{Conn: raw, release: context.AfterFunc(d.life, func() { _ = raw.Close() })}
	if config == nil {
		return conn, nil
	}
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(addr)
	}
	secure := tls.Client(conn, config)
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("TLS handshake: %w", err)
	}
	return secure, nil
}

type mortalConn struct {
	net.Conn
	release func() bool
}

func (c *mortalConn) Close() error {
	c.release()
	return c.Conn.Close()
}
