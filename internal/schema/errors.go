package schema

import (
	"crypto/x509"
	"errors"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"
)

// ErrMisconfigured marks a mistake in the connection's settings that has no SQLSTATE of its own.
var ErrMisconfigured = errors.New("the database URL does not suit the server")

// Misconfigured reports whether waiting cannot mend err: the schema is not
// migrated; the server refuses the role, its password, the database or a
// setting; or we refuse the server's certificate.
// Programs stop on such an error at start, and retry on any other.
func Misconfigured(err error) bool {
	code := sqlState(err)
	return pgerrcode.IsInvalidAuthorizationSpecification(code) || code == pgerrcode.InvalidCatalogName || code == pgerrcode.InsufficientPrivilege ||
		RefusedSetting(err) || UntrustedCertificate(err) || errors.Is(err, ErrNotMigrated) || errors.Is(err, ErrMisconfigured)
}

// RefusedSetting reports whether the server turned a connection away for one of
// the settings that came with it: an unknown name, a bad value, or one that a
// session cannot change.
func RefusedSetting(err error) bool {
	switch sqlState(err) {
	case pgerrcode.UndefinedObject, pgerrcode.InvalidName, pgerrcode.InvalidParameterValue, pgerrcode.SyntaxError, pgerrcode.CantChangeRuntimeParam:
		return is[*pgconn.ConnectError](err)
	}
	return false
}

// UntrustedCertificate reports whether PostgreSQL's certificate has another issuer
// or host than the URL asks for. One that is out of date is not counted, since a
// renewal or a corrected clock mends that.
func UntrustedCertificate(err error) bool {
	return is[*pgconn.ConnectError](err) && (is[x509.UnknownAuthorityError](err) || is[x509.HostnameError](err))
}

func sqlState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr != nil {
		return pgErr.Code
	}
	return ""
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}
