package compatibility

import (
	"bytes"
	"cmp"
	"fmt"
	"go/ast"
	"go/format"
	"go/parser"
	"go/token"
	"go/types"
	"maps"
	"slices"
	"strings"
)

// declarations returns a package's exported API as Go with empty bodies. Unlike the
// compiler's export data, that can be reviewed, and every later Go reads it.
func declarations(pkg *types.Package) (string, error) {
	imports := map[string]bool{}
	qualify := func(other *types.Package) string {
		if other == pkg {
			return ""
		}
		imports[fmt.Sprintf("%q\n", other.Path())] = true
		return other.Name()
	}
	var body bytes.Buffer
	for _, name := range pkg.Scope().Names() {
		if !token.IsExported(name) {
			continue
		}
		switch object := pkg.Scope().Lookup(name).(type) {
		case *types.Const:
			declared := strings.TrimSuffix(types.ObjectString(object, qualify), " "+object.Type().String())
			fmt.Fprintf(&body, "\n%s = %s\n", declared, object.Val().ExactString())
		case *types.TypeName:
			writeType(&body, object, qualify)
		case *types.Func:
			fmt.Fprintf(&body, "\n%s {}\n", types.ObjectString(object, qualify))
		default:
			fmt.Fprintf(&body, "\n%s\n", types.ObjectString(object, qualify))
		}
	}
	source := fmt.Sprintf("package %s\nimport (\n%s)\n%s", pkg.Name(), strings.Join(slices.Sorted(maps.Keys(imports)), ""), &body)
	formatted, err := format.Source([]byte(source))
	return string(formatted), err
}

func writeType(w *bytes.Buffer, object *types.TypeName, qualify types.Qualifier) {
	if fields, ok := object.Type().Underlying().(*types.Struct); ok && !object.IsAlias() {
		fmt.Fprintf(w, "\ntype %s struct {\n", types.TypeString(object.Type(), qualify))
		writeFields(w, fields, qualify)
		w.WriteString("}\n")
	} else {
		fmt.Fprintf(w, "\n%s\n", types.ObjectString(object, qualify))
	}
	named, ok := object.Type().(*types.Named)
	if !ok {
		return
	}
	for _, method := range slices.SortedFunc(named.Methods(), func(a, b *types.Func) int { return cmp.Compare(a.Name(), b.Name()) }) {
		if method.Exported() {
			fmt.Fprintf(w, "func (_ %s) %s", types.TypeString(method.Signature().Recv().Type(), qualify), method.Name())
			types.WriteSignature(w, method.Signature(), qualify)
			w.WriteString("\n")
		}
	}
}

func writeFields(w *bytes.Buffer, fields *types.Struct, qualify types.Qualifier) {
	opaque := false
	for i := range fields.NumFields() {
		field := fields.Field(i)
		if !field.Exported() {
			opaque = true
			continue
		}
		if !field.Embedded() {
			w.WriteString(field.Name() + " ")
		}
		w.WriteString(types.TypeString(field.Type(), qualify))
		if tag := fields.Tag(i); tag != "" {
			w.WriteString(" `" + tag + "`")
		}
		w.WriteString("\n")
	}
	if opaque {
		w.WriteString("_ func() // unexported fields: do not compare\n")
	}
}

// parse reads declarations back, against the packages that like imports.
func parse(source string, like *types.Package) (*types.Package, error) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, like.Name(), source, 0)
	if err != nil {
		return nil, err
	}
	config := types.Config{Importer: importsOf{like}, IgnoreFuncBodies: true}
	return config.Check(like.Path(), files, []*ast.File{file}, nil)
}

type importsOf struct{ *types.Package }

func (p importsOf) Import(path string) (*types.Package, error) {
	for _, imported := range p.Imports() {
		if imported.Path() == path {
			imported.MarkComplete() // It holds all that the API refers to.
			return imported, nil
		}
	}
	return nil, fmt.Errorf("the API no longer uses %s", path)
}
