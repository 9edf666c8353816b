package kafka

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"reflect"
	"slices"
	"strings"
	"syscall"

	"github.com/IBM/sarama"
)

// ErrAccessDenied is wrapped by errors that come from wrong credentials or
// certificates, on either side, and not from an outage.
var ErrAccessDenied = errors.New("access denied")

var (
	errClosed = errors.New("the Kafka publisher is closed")
	errSilent = errors.New("no answer")
)

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

func isHangUp(err error) bool {
	return isAny(err, io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.ECONNABORTED, syscall.EPIPE)
}

// refusedByTLS reports whether the peer ended the handshake over a certificate
// or a setting. An overloaded one sends other alerts, such as internal_error.
func refusedByTLS(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	if !ok || op.Op != "remote error" {
		return false
	}
	// crypto/tls keeps the alert's number in a type that it does not export.
	alert := reflect.ValueOf(op.Err)
	// These are RFC 8446's handshake_failure to decrypt_error, protocol_version,
	// insufficient_security, unrecognized_name and certificate_required.
	return alert.CanUint() && slices.Contains([]uint64{40, 42, 43, 44, 45, 46, 47, 48, 49, 51, 70, 71, 112, 116}, alert.Uint())
}

// tooManyConnections reports whether a failed login was only one too many.
// Amazon MSK says "Too many connects" under the code for a wrong password, so
// the broker's words are all that tells the two apart.
func tooManyConnections(err error) bool {
	return strings.Contains(strings.ToLower(err.Error()), "too many connect")
}

// explain marks the errors that mean ErrAccessDenied, and adds what to check.
func explain(err error) error {
	denied := func(fix string) error { return fmt.Errorf("%w: %w (%s)", ErrAccessDenied, err, fix) }
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	switch {
	case err == nil || errors.Is(err, ErrAccessDenied):
		return err
	case tooManyConnections(err):
		return err
	case untrusted:
		return denied("check the TLS CA file and server name")
	case notTLS:
		return denied("this port does not speak TLS")
	case refusedByTLS(err):
		return denied("check the TLS client certificate")
	case errors.Is(err, sarama.ErrSASLAuthenticationFailed):
		return denied("check the SASL user and password, or token")
	case isAny(err, sarama.ErrUnsupportedSASLMechanism, sarama.ErrIllegalSASLState):
		return denied("check the SASL mechanism against the listener's")
	case isAny(err, sarama.ErrGroupAuthorizationFailed, sarama.ErrClusterAuthorizationFailed):
		return denied("check this user's ACLs")
	case isHangUp(err):
		// A listener that wants other security hangs up just as a dying or a full broker does.
		return fmt.Errorf("%w (the broker hung up; if it is running, check the TLS and SASL settings against its listener, and its limits on connections)", err)
	}
	return err
}
