// Sets the blocks of blocks.py. Strings from JSON are never evaluated.
#let report = json(bytes(sys.inputs.report))

#let (ink, quiet, line) = ("#1c2430", "#5d6877", "#d5dbe3").map(rgb)
#let tones = (quiet: quiet, good: rgb("#0f7a5f"), warn: rgb("#a85a00"), bad: rgb("#b92b27"))
#let fonts = ("DejaVu Sans", "Noto Sans CJK JP")

#set document(title: report.title)
#set text(font: fonts, size: 9pt, fill: ink)
#set par(leading: 0.7em)
#set page(paper: "a4", margin: (x: 20mm, y: 22mm), footer: context text(7.5pt, quiet)[
  #report.title #h(1fr) #counter(page).display("1 of 1", both: true)
])
#show heading: set text(11.5pt, rgb("#16263d"))
#show heading: set block(above: 2em, below: 0.9em)
// The font has the Chinese forms of these characters too.
#show regex("\p{Han}+"): set text(lang: "zh")

#let styled(words, style) = text(
  fill: tones.at(style, default: ink),
  font: if style == "code" { ("DejaVu Sans Mono", ..fonts) } else { fonts },
  words,
)

#let cell(it, size: 1em, weight: "regular") = {
  // A long name has no spaces to break at.
  show regex("[!-~\p{Cyrillic}\p{Greek}]{20,}"): run => run.text.clusters().join(box())
  if it.colour != none { box(circle(radius: 0.32em, fill: rgb(it.colour))) + h(0.5em) }
  text(size, weight: weight, styled(it.text, it.style))
  if it.note != "" { linebreak() + text(7pt, quiet, it.note) }
}

#let tiles(it) = grid(
  columns: (1fr,) * it.cells.len(), column-gutter: 6pt, inset: 8pt, fill: rgb("#f1f4f8"),
  ..it.cells.pairs().map(((label, each)) => text(7.5pt, quiet, label) + linebreak() + cell(each, size: 14pt, weight: "bold")),
)

// Columns of short cells keep their width. The others share the rest, by the length of their longest line.
#let width(cells) = {
  let lines = cells.map(each => each.text.split("\n") + (each.note,)).flatten()
  let longest = calc.max(..lines.map(each => each.clusters().len()))
  if longest <= 19 or cells.all(each => each.style == "number") { auto } else { calc.sqrt(calc.min(longest, 90)) * 1fr }
}

// A row that may be longer than a page has to break.
#let row(cells) = {
  let is-long = cells.any(each => each.text.len() > 400)
  cells.map(each => table.cell(breakable: is-long, cell(each)))
}

#let rows(it) = {
  set text(8pt)
  let widths = range(it.columns.len()).map(x => width(it.rows.map(cells => cells.at(x))))
  table(
    columns: if widths.all(each => each == auto) { (1fr,) * widths.len() } else { widths },
    align: it.rows.first().map(each => if each.style == "number" { right } else { left }),
    stroke: (_, y) => if y > 0 { (top: 0.5pt + line) },
    inset: (x, _) => (left: if x > 0 { 12pt } else { 0pt }, right: 0pt, y: 5pt),
    table.header(..it.columns.map(name => text(7.5pt, quiet, name))),
    ..it.rows.map(row).flatten(),
  )
}

#let draw(it) = if it.kind == "paragraph" {
  set text(7.5pt) if it.style == "quiet"
  if it.link == "" { par(styled(it.text, it.style)) }
} else if it.kind == "verdict" {
  let tone = tones.at(it.style)
  block(width: 100%, inset: 10pt, fill: tone.lighten(93%), stroke: (left: 3pt + tone), breakable: false, {
    text(12.5pt, tone, weight: "bold", it.text)
    if it.detail != "" { par(it.detail) }
  })
} else if it.kind == "steps" {
  enum(..it.items)
} else if it.kind == "facts" {
  set text(8.5pt)
  table(
    columns: (26mm, 1fr), stroke: (_, y) => (top: 0.5pt + line, x: none, bottom: none), inset: (x: 0pt, y: 5pt),
    ..it.cells.pairs().map(((label, each)) => (strong(label), table.cell(breakable: each.text.len() > 400, cell(each)))).flatten(),
  )
} else if it.kind == "chart" {
  align(center, image(bytes(it.svg), format: "svg", alt: it.description, width: 62%))
} else if it.kind == "tiles" {
  block(breakable: false, tiles(it))
} else {
  rows(it)
}

#text(19pt, rgb("#16263d"), weight: "bold", report.title)

#text(8pt, quiet, report.subtitle)

#for section in report.sections {
  let body = heading(section.title) + section.blocks.map(draw).join()
  // Only a long section is split between pages.
  context block(above: 2.2em, width: 100%, breakable: measure(body, width: 170mm).height > 120mm, body)
}
