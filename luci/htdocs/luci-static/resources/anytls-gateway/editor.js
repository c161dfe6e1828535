'use strict';
'require baseclass';
'require anytls-gateway.widgets as widgets';

// A text area with line numbers, and the reading of a file into it.

const { el } = widgets;
const MAX_BYTES = 512 * 1024;

/**
 * Reads a file as editors save it: UTF-8, or UTF-16 with a byte-order mark.
 * @param {Blob} file
 * @returns {Promise<string>}
 */
async function readText(file) {
  if (file.size > MAX_BYTES) throw new Error(_('The file is larger than 512 KiB.'));
  const bytes = new Uint8Array(await file.arrayBuffer());
  const mark = bytes.slice(0, 2).join();
  const encoding = mark === '255,254' ? 'utf-16le' : mark === '254,255' ? 'utf-16be' : 'utf-8';
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error(_('The file is not UTF-8 text. Save it as UTF-8, and try again.'));
  }
}

/**
 * @param {string} text
 * @param {number} line From 1.
 * @returns {number}
 */
function endOfLine(text, line) {
  return text.split('\n', line).join('\n').length;
}

/**
 * @param {string} text
 * @returns {Editor}
 */
function create(text) {
  const numbers = el('div', { class: 'atg-numbers', 'aria-hidden': 'true' });
  const input = el('textarea', { wrap: 'off', spellcheck: 'false', autocapitalize: 'off', 'aria-label': _('File') });
  input.value = text;

  /** @type {(lines: number[]) => void} */
  const mark = (lines) => {
    const rows = input.value.split('\n').map((line, index) => `${index + 1}\n`);
    /** @type {Child[]} */
    const parts = [];
    let next = 0;
    for (const line of [...new Set(lines)].sort((a, b) => a - b)) {
      parts.push(rows.slice(next, line - 1).join(''), el('mark', '', rows[line - 1]));
      next = line;
    }
    widgets.fill(numbers, ...parts, rows.slice(next).join(''));
    numbers.scrollTop = input.scrollTop;
  };
  /** @type {(line: number) => void} */
  const goTo = (line) => {
    input.focus();
    input.selectionStart = input.selectionEnd = endOfLine(input.value, line);
    input.scrollTo(0, line * parseFloat(getComputedStyle(input).lineHeight) - input.clientHeight / 2);
  };

  let frame = 0;
  // Inserted text can fire an event for each of its lines.
  input.addEventListener('input', () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => mark([]));
  });
  input.addEventListener('scroll', () => numbers.scrollTo(0, input.scrollTop));
  mark([]);
  return { element: el('div', 'atg-editor', numbers, input), input, mark, goTo };
}

return baseclass.extend({ readText, endOfLine, create });
