//! Compressed certificates (RFC 8879), which a server may send because browsers offer to take them.
//!
//! rustls limits the output to 64 KiB. Each decoder must also keep its window near that, whatever
//! the server asks for.

use std::io::Read;

use rustls::CertificateCompressionAlgorithm as Algorithm;
use rustls::compress::{CertDecompressor, DecompressionFailed};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

pub static ALL: [&dyn CertDecompressor; 3] = [
    &Decompressor(Algorithm::Zlib),
    &Decompressor(Algorithm::Brotli),
    &Decompressor(Algorithm::Zstd),
];

#[derive(Debug)]
struct Decompressor(Algorithm);

impl CertDecompressor for Decompressor {
    fn decompress(&self, input: &[u8], output: &mut [u8]) -> Result<(), DecompressionFailed> {
        match self.0 {
            Algorithm::Zlib => fill(output, flate2::bufread::ZlibDecoder::new(input)),
            Algorithm::Brotli => brotli(input, output),
            _ => zstd(input, output),
        }
        .ok_or(DecompressionFailed)
    }

    fn algorithm(&self) -> Algorithm {
        self.0
    }
}

fn brotli(input: &[u8], output: &mut [u8]) -> Option<()> {
    // The first bits give the window's size (RFC 7932, section 9.1). Any that holds the whole
    // output decodes alike, so one above 256 KiB is read as that.
    let (&first, rest) = input.split_first()?;
    let first = match first {
        // An extension, for windows of up to a gigabyte.
        _ if first & 0x7f == 0x11 => return None,
        _ if first & 1 == 1 && first & 0x0e != 0 => [(first & 0xf0) | 0x03],
        _ => [first],
    };
    let stream = first.as_slice().chain(rest);
    fill(output, brotli_decompressor::Decompressor::new(stream, 4096))
}

fn zstd(mut input: &[u8], output: &mut [u8]) -> Option<()> {
    let mut decoder = FrameDecoder::new();
    decoder.init(&mut input).ok()?;
    let one_too_many = BlockDecodingStrategy::UptoBytes(output.len() + 1);
    let is_whole = decoder.decode_blocks(&mut input, one_too_many).ok()?;
    fill(output, &decoder.collect().filter(|_| is_whole)?[..])
}

/// `None` unless `source` has exactly as many bytes as `output`.
fn fill(output: &mut [u8], mut source: impl Read) -> Option<()> {
    source.read_exact(output).ok()?;
    (source.read(&mut [0]).ok()? == 0).then_some(())
}
