"""Rewrite a kernel's AMDGPU LLVM IR into IR that runs on the host, under the model in `model/`."""

import re

_TYPE = r"<\d+ x \w+>|float|double|half|bfloat|i\d+|\bptr\b"
_SLOT, _TAG_SHIFT, _FIRST_LDS_TAG = 128, 48, 128

_DECLARATIONS = """
declare i32 @model_thread()
declare i32 @model_workgroup()
declare void @model_barrier()
declare void @model_call(i32, ptr)
declare ptr @model_access(ptr, i64, i64, i32)
"""

# A split barrier is passed when its wait is.
_CONTROL = {
    "workitem.id.x": "%r = call i32 @model_thread()\n ret i32 %r",
    "workgroup.id.x": "%r = call i32 @model_workgroup()\n ret i32 %r",
    "s.barrier": "call void @model_barrier()\n ret void",
    "s.barrier.wait": "call void @model_barrier()\n ret void",
    "s.barrier.signal": "ret void",
    "sched.barrier": "ret void",
}


def _size(type):
    lanes, scalar = re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", type).groups()
    bits = {"float": 32, "double": 64, "half": 16, "bfloat": 16}.get(scalar) or int(scalar[1:])
    return int(lanes or 1) * bits // 8


def _pointer(tag):
    return f"inttoptr (i64 {tag << _TAG_SHIFT} to ptr)"


def _checked_accesses(text):
    def checked(match):
        start, type, pointer, alignment = match.group("start", "type", "pointer", "alignment")
        address, is_store = f"%at{match.start()}", int(start.startswith("store"))
        arguments = f"ptr {pointer}, i64 {_size(type)}, i64 {alignment}, i32 {is_store}"
        return (
            f"  {address} = call ptr @model_access({arguments})\n  {start}, ptr {address}, align 1"
        )

    start = rf"(?P<start>(?:%\w+ = load|store) (?P<type>{_TYPE}).*?)"
    pattern = rf"(?m)^  {start}, ptr (?P<pointer>.*), align (?P<alignment>\d+)$"
    result, count = re.subn(pattern, checked, text)
    assert count == len(re.findall(r"= load |^  store ", text, re.MULTILINE))
    return result


def _definition(declaration, find_intrinsic):
    result, name, parameters = declaration.groups()
    result = (re.findall(_TYPE, result) or ["void"])[-1]
    types = re.findall(_TYPE, re.sub(r"range\(.*?\)", "", parameters))
    body = _CONTROL.get(name)
    if body is None:
        lines = [f"%slots = alloca [{len(types) + 1} x [{_SLOT} x i8]]"]
        for i, type in enumerate(types):
            lines.append(f"%p{i} = getelementptr i8, ptr %slots, i64 {(i + 1) * _SLOT}")
            lines.append(f"store {type} %a{i}, ptr %p{i}, align 1")
        lines.append(f"call void @model_call(i32 {find_intrinsic(name)}, ptr %slots)")
        ending = [f"%r = load {result}, ptr %slots, align 1", f"ret {result} %r"]
        body = "\n ".join(lines + (["ret void"] if result == "void" else ending))
    parameters = ", ".join(f"{type} %a{i}" for i, type in enumerate(types))
    return f"define internal {result} @amdgcn.{name}({parameters}) {{\n {body}\n}}"


def _older_float_literals(text):
    """The host's LLVM takes an f32 only as the bits of a double."""

    def bits(match):
        return f"bitcast (i32 u0x{match[1]} to float)"

    text = re.sub(r"\bf0x([0-9A-F]{8})\b", bits, text)
    named = {"+inf": "7F800000", "-inf": "FF800000", "+qnan": "7FC00000"}
    return re.sub(r"[+-](inf|qnan)\b", lambda match: bits([None, named[match[0]]]), text)


def for_host(text, find_intrinsic):
    """Return IR that defines `void entry()`, and the size of each LDS array."""
    lds = dict(re.findall(r"(?m)^@(lds\d+) = .* global \[(\d+) x i8\]", text))
    text = re.sub(r"(?m)^(target |attributes |@lds|!|  fence ).*$", "", text)
    text = re.sub(r" #\d+|,? !\w+ !\d+|amdgpu_kernel | addrspace\(\d\)", "", text)
    text = re.sub(r'call .* asm sideeffect "", "=v,0"\((.*)\)', r"freeze \1", text)
    for i, name in enumerate(lds):
        text = re.sub(rf"@{name}\b", _pointer(_FIRST_LDS_TAG + i), text)
    name, parameters = re.search(r"define void @(\w+)\((.*)\)", text).groups()
    text = _checked_accesses(_older_float_literals(text)).replace("@llvm.amdgcn.", "@amdgcn.")
    text = re.sub(
        r"(?m)^declare (.*) @amdgcn\.([\w.]+)\((.*)\)$",
        lambda declaration: _definition(declaration, find_intrinsic),
        text,
    )
    buffers = ", ".join(f"ptr {_pointer(i + 1)}" for i in range(parameters.count("ptr")))
    entry = f"define void @entry() {{\n call void @{name}({buffers})\n ret void\n}}\n"
    text = text.replace(f"define void @{name}(", f"define internal void @{name}(")
    return text + _DECLARATIONS + entry, [int(size) for size in lds.values()]
