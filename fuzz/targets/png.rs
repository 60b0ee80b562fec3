//! A damaged PNG gives an error or a picture of the size asked for, and never a panic.
#![no_main]

use bytebudget_raster::png as codec;

/// Makes each chunk's checksum right, so that a change gets past it.
fn sign(file: &mut [u8]) -> Option<()> {
    let mut rest = file.get_mut(8..)?;
    loop {
        let (length, after) = rest.split_first_chunk_mut()?;
        let (chunk, after) =
            after.split_at_mut_checked(u32::from_be_bytes(*length) as usize + 4)?;
        let (checksum, after) = after.split_first_chunk_mut()?;
        (*checksum, rest) = (crc32fast::hash(chunk).to_be_bytes(), after);
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut file = data.to_vec();
    sign(&mut file);
    let Ok(size) = imagesize::blob_size(&file) else {
        return;
    };
    if size.width.saturating_mul(size.height) > 1 << 18 {
        return; // large pictures are slow, and Python refuses huge ones before this
    }
    let factor = 1 + file.len() % 5;
    let to = (size.width.div_ceil(factor), size.height.div_ceil(factor));
    if let Ok(Some(codec::Png { raster, .. })) = codec::read(&file, to) {
        assert_eq!(raster.pixels.len(), to.0 * to.1 * raster.channels);
    }
});
