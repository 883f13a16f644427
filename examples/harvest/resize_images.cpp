// Shrinks every JPEG in a folder to a given width and stamps a watermark on it. A step is one image.
#include <millrace/task.h>

#include <memory>

#include "example.h"

// After <cstdio>, which it needs and does not include.
#include <jpeglib.h>

namespace {

namespace fs = std::filesystem;

struct Image {
  std::size_t width = 0;
  std::size_t height = 0;
  std::vector<unsigned char> rgb = std::vector<unsigned char>(3 * width * height);

  unsigned char* pixel(std::size_t x, std::size_t y) { return &rgb[3 * (y * width + x)]; }
};

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

File open_file(const fs::path& path, const char* mode) {
  File file(std::fopen(path.c_str(), mode), std::fclose);
  if (!file) throw std::runtime_error("cannot open " + path.string());
  return file;
}

// libjpeg's own handlers exit on an error, and carry on past damaged data.
jpeg_error_mgr* throwing(jpeg_error_mgr& errors) {
  jpeg_std_error(&errors);
  errors.error_exit = [](j_common_ptr codec) {
    char message[JMSG_LENGTH_MAX];
    codec->err->format_message(codec, message);
    jpeg_destroy(codec);
    throw std::runtime_error(message);
  };
  errors.emit_message = [](j_common_ptr codec, int level) {
    if (level < 0) codec->err->error_exit(codec);
  };
  return &errors;
}

Image read_jpeg(const fs::path& path) {
  const File file = open_file(path, "rb");
  jpeg_error_mgr errors;
  jpeg_decompress_struct codec{.err = throwing(errors)};
  jpeg_create_decompress(&codec);
  jpeg_stdio_src(&codec, file.get());
  jpeg_read_header(&codec, TRUE);
  codec.out_color_space = JCS_RGB;
  jpeg_start_decompress(&codec);
  Image image{codec.output_width, codec.output_height};
  for (std::size_t y = 0; y < image.height; ++y) {
    unsigned char* row = image.pixel(0, y);
    jpeg_read_scanlines(&codec, &row, 1);
  }
  jpeg_destroy_decompress(&codec);
  return image;
}

void write_jpeg(const fs::path& path, Image& image) {
  const File file = open_file(path, "wb");
  jpeg_error_mgr errors;
  jpeg_compress_struct codec{.err = throwing(errors)};
  jpeg_create_compress(&codec);
  jpeg_stdio_dest(&codec, file.get());
  codec.image_width = image.width;
  codec.image_height = image.height;
  codec.input_components = 3;
  codec.in_color_space = JCS_RGB;
  jpeg_set_defaults(&codec);
  jpeg_set_quality(&codec, 90, TRUE);
  jpeg_start_compress(&codec, TRUE);
  for (std::size_t y = 0; y < image.height; ++y) {
    unsigned char* row = image.pixel(0, y);
    jpeg_write_scanlines(&codec, &row, 1);
  }
  jpeg_finish_compress(&codec);
  jpeg_destroy_compress(&codec);
}

// Each pixel is the mean of the box that it covers. A narrower image keeps its size.
Image shrink(Image& source, std::size_t width) {
  width = std::min(width, source.width);
  Image small{width, std::max<std::size_t>(1, source.height * width / source.width)};
  for (std::size_t y = 0; y < small.height; ++y) {
    for (std::size_t x = 0; x < small.width; ++x) {
      std::size_t sums[3] = {};
      std::size_t count = 0;
      for (std::size_t v = y * source.height / small.height; v < (y + 1) * source.height / small.height;
           ++v) {
        for (std::size_t u = x * source.width / width; u < (x + 1) * source.width / width; ++u, ++count) {
          for (int colour = 0; colour < 3; ++colour) sums[colour] += source.pixel(u, v)[colour];
        }
      }
      for (int colour = 0; colour < 3; ++colour)
        small.pixel(x, y)[colour] = (sums[colour] + count / 2) / count;
    }
  }
  return small;
}

// A half-transparent white M in the lower right corner.
void watermark(Image& image) {
  constexpr const char* kGlyph[] = {"#...#.", "##.##.", "#.#.#.", "#...#.", "#...#.", "......"};
  const std::size_t cell = std::min(image.width, image.height) / 24;
  for (std::size_t y = 0; y < 6 * cell; ++y) {
    for (std::size_t x = 0; x < 6 * cell; ++x) {
      if (kGlyph[y / cell][x / cell] != '#') continue;
      unsigned char* pixel = image.pixel(image.width - 6 * cell + x, image.height - 6 * cell + y);
      for (int colour = 0; colour < 3; ++colour) pixel[colour] = (pixel[colour] + 255) / 2;
    }
  }
}

class Resize : public millrace::harvest::IterativeTask {
 public:
  Resize(fs::path input, fs::path output, std::uint32_t width)
      : input_(std::move(input)), output_(std::move(output)), width_(width) {}

  void create() override {
    for (const fs::directory_entry& entry : fs::directory_iterator(input_)) {
      std::string extension = entry.path().extension();
      for (char& letter : extension)
        letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
      if (extension == ".jpg" || extension == ".jpeg") files_.push_back(entry.path());
    }
    std::ranges::sort(files_);
    if (files_.empty()) throw std::runtime_error(input_.string() + " has no JPEG files");
    if (width_ == 0) throw std::runtime_error("WIDTH must be at least 1");
    fs::create_directories(output_);
    if (fs::equivalent(input_, output_))
      throw std::runtime_error("OUTPUT_FOLDER would overwrite the originals");
  }

  bool step() override {
    const fs::path& path = files_.at(done_);
    try {
      Image image = read_jpeg(path);
      Image small = shrink(image, width_);
      watermark(small);
      write_jpeg(output_ / path.filename(), small);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(path.string() + ": " + error.what());
    }
    return ++done_ < files_.size();
  }

  bool save(const fs::path& folder) override {
    example::State(folder, std::ios::out).copy(done_);
    return true;
  }

  void restore(const fs::path& folder) override { example::State(folder, std::ios::in).copy(done_); }

  [[nodiscard]] std::size_t done() const { return done_; }

 private:
  fs::path input_;
  fs::path output_;
  std::uint32_t width_;
  std::vector<fs::path> files_;
  std::size_t done_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  return example::guarded_main(argc, argv, 3, "resize_images INPUT_FOLDER OUTPUT_FOLDER WIDTH",
                               [](const auto& words) {
                                 Resize task(words[0], words[1], example::whole_number(words[2], "WIDTH"));
                                 if (millrace::harvest::run(task))
                                   std::printf("resized %zu images\n", task.done());
                               });
}
