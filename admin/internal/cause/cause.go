// Package cause reduces the text of an error to what it has in common with other
// failures of the same cause, so that they can be counted and retried together.
//
// It masks what differs from one message to the next: IDs, numbers, addresses,
// times and quoted values. It keeps what tells causes apart: words, SQLSTATEs,
// HTTP statuses and the names of constraints, tables and columns. This is a guess,
// so it only ever serves to choose messages for an operator who has seen the result.
package cause

import (
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// IDLength is the number of hex digits in an ID.
	IDLength = 10

	mask = "<*>"
	// A long error is stored cut short, at a place that depends on the length of the
	// IDs in it. Ignoring its end keeps that from making groups.
	maxBytes = 500
)

// ID names the group of the messages of one type that have failed for one cause.
func ID(typ, cause string) string {
	sum := sha256.Sum256([]byte(typ + "\x00" + cause))
	return hex.EncodeToString(sum[:])[:IDLength]
}

// Of returns the cause of an error, given as it is stored: with \n for a line break.
func Of(reason string) string {
	var out []byte
	var previous string // the last word, in lower case
	for rest := withoutStack(reason); rest != "" && len(out) < maxBytes; {
		r, size := utf8.DecodeRuneInString(rest)
		piece, varies := rest[:size], false
		switch {
		case inWord(r) && r != '.':
			piece = firstWord(rest)
			varies = wordVaries(piece) && !isCode(previous, piece, rest[len(piece):])
			previous = strings.ToLower(piece)
		case r == '\\' && len(rest) > 1 && strings.IndexByte("nrt", rest[1]) >= 0:
			piece = rest[:2]
		default:
			if value := firstValue(rest, out); value != "" {
				piece, varies, previous = value, !slices.Contains(beforeAName, previous), ""
			}
		}
		rest = rest[len(piece):]
		if varies {
			out = appendMask(out)
		} else {
			out = append(out, piece...)
		}
	}
	return strings.TrimSpace(string(out))
}

// withoutStack cuts off a stack trace, as Go's runtime, a Go library or a JVM writes it.
func withoutStack(reason string) string {
	lines := strings.Split(reason, `\n`)
	for i := 1; i < len(lines); i++ {
		switch line := lines[i]; {
		case strings.HasPrefix(line, "goroutine "), strings.HasPrefix(line, `\tat `):
			return strings.Join(lines[:i], `\n`)
		case strings.HasPrefix(line, `\t`) && strings.Contains(line, ".go:"): // The line before names the function.
			return strings.Join(lines[:max(i-1, 1)], `\n`)
		}
	}
	return reason
}

// A word takes in the signs that hold an ID, a host, a path or an address together.
func inWord(r rune) bool {
	return unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune("_-./@+%#", r)
}

func firstWord(text string) string {
	if end := strings.IndexFunc(text, func(r rune) bool { return !inWord(r) }); end >= 0 {
		text = text[:end]
	}
	return strings.TrimRight(text, ".")
}

var (
	// After these words, quotes hold the name of what is wrong and not a message's data.
	beforeAName = strings.Fields("constraint relation table column index function field topic")
	// After these, three digits are a status.
	beforeAStatus = strings.Fields("http status statuscode status_code code returned answered responded http/1.1 http/2")
	partsOfDates  = strings.Fields("Mon Tue Wed Thu Fri Sat Sun Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec AM PM")
	// These start a code such as not_found, which has the shape of an ID such as ord_kfjqz.
	startsOfCodes = strings.Fields("no not non bad too is in on out by for to has max min low new old err api key row tax job sql db io tx pg rpc ssl tls dns net")

	termWithDigits = regexp.MustCompile(`^(?i:(u?int|float|base|sha-?|utf-?|ipv|oauth|http/?|tcp|udp)[0-9.]{1,3}|x509|s3|md5)$`)
)

func wordVaries(word string) bool {
	if strings.ContainsFunc(word, unicode.IsDigit) {
		return !termWithDigits.MatchString(word)
	}
	// By chance, a short random ID often has no digit.
	prefix, random, _ := strings.Cut(word, "_")
	prefixed := (len(prefix) == 2 || len(prefix) == 3 || prefix == "cust" || prefix == "acct") && prefix == strings.ToLower(prefix) &&
		len(random) >= 4 && !strings.ContainsAny(random, "_./") && !slices.Contains(startsOfCodes, prefix)
	allHex := len(word) >= 6 && strings.Trim(word, "abcdef-") == "" && strings.Trim(word, "-") != ""
	return prefixed || allHex || strings.Contains(word, "@") || slices.Contains(partsOfDates, word)
}

// isCode reports whether word is a SQLSTATE or an HTTP status.
func isCode(previous, word, rest string) bool {
	if previous == "sqlstate" {
		return true
	}
	if len(word) != 3 {
		return false
	}
	status, _ := strconv.Atoi(word)
	name := http.StatusText(status)
	return name != "" && (slices.Contains(beforeAStatus, previous) || strings.HasPrefix(rest, " "+name))
}

// firstValue returns the quoted value with which text starts, or the (value) of
// PostgreSQL's "Key (id)=(value)". An apostrophe within a word starts none.
func firstValue(text string, before []byte) string {
	last, _ := utf8.DecodeLastRune(before)
	closing := text[0]
	switch {
	case closing == '(' && last == '=':
		closing = ')'
	case closing != '"' && closing != '`' && (closing != '\'' || unicode.IsLetter(last)):
		return ""
	}
	for i := 1; i < len(text); i++ {
		next, _ := utf8.DecodeRuneInString(text[i+1:])
		if text[i] == '\\' {
			i++
		} else if text[i] == closing && (closing != '\'' || !unicode.IsLetter(next)) {
			return text[:i+1]
		}
	}
	if strings.HasSuffix(text, "…") { // The error was cut short within the value.
		return text
	}
	return ""
}

// appendMask joins masks that only punctuation separates, so that a time or a list
// of any length becomes one.
func appendMask(out []byte) []byte {
	end := len(out)
	for end > 0 && strings.IndexByte(" ,:", out[end-1]) >= 0 {
		end--
	}
	if end >= len(mask) && string(out[end-len(mask):end]) == mask {
		return out[:end]
	}
	return append(out, mask...)
}
